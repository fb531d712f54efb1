"""Command line, recipes, data, training loop and checkpoints."""
