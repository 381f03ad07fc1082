"""`--call` and `kpatch limits`: judging the launches that a script makes, with no GPU."""
