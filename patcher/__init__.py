"""Everything with an effect: reading and writing files, running checks, and the command line."""
