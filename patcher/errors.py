"""Errors that the user can act on."""


class KpatchError(Exception):
    """Shown as one line, with exit status 2."""
