"""Pull requests: the branches that carry them, and the forges that host them."""
