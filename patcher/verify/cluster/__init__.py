"""`--ray`: the worker pool, once for each GPU of a Ray cluster."""
