"""The errors that commands report without a traceback."""


class UserError(Exception):
    """A mistake in the user's input or settings. The message says how to mend it."""
