"""From a recipe to a model on its ranks, for every command that runs one."""
