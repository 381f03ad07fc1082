"""The worker process: the only code that imports torch or triton."""
