"""From a GPU fault to its cause."""
