"""Scripts behind the figures in docs/figures.md. They need a GPU."""
