"""Exit statuses."""

CLEAN, FOUND, WRONG_USE, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 130


class WrongUse(Exception):
    """Ends the command with status 2. Each argument is a line for stderr."""
