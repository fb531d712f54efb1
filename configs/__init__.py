"""The shipped recipes: each YAML file here can be named on the command line without its suffix."""
