"""One command that proves a GPU, from a bare checkout with no network. docs/performance.md describes it."""
