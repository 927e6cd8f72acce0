"""Expected failures, which the command line reports without a stack trace."""


class InputError(ValueError):
    """Invalid input or settings. The message names the file, key or value, and the remedy."""


class GateFailedError(Exception):
    """A gate failed, so a complete run was not published. The failure is already reported."""
