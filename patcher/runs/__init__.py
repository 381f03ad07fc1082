"""`--run`: the user's own command, as a source of launches and as a test of the patches."""
