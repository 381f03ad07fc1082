"""Making up launches of a kernel from its launch sites and the way it uses each argument."""
