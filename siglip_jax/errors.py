"""The error for mistakes that the user can mend."""


class UserError(ValueError):
    """Bad input. The command line prints the message as one line, without a traceback."""
