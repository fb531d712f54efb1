class UserError(Exception):
    """A mistake that the user can mend. The command line prints its message alone and exits with status 2."""
