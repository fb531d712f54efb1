"""One command that proves a GPU, from a bare checkout with no network. docs/proving-a-gpu.md describes it."""
