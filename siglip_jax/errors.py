"""The error for mistakes that the user can mend."""


class UserError(ValueError):
    """Bad input. The command line prints the message as one line, without a traceback."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise UserError(message)
