"""The sections of a recipe: every key, with its type, default and meaning."""
