"""Everything with an effect: reading and writing files, running checks, and the command line."""

__version__ = "0.3.0"
