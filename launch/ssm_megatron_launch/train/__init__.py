"""`train`: starting the ranks of a run, its loop, and saving and resuming."""
