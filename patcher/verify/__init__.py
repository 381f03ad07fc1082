"""Checking a patch: from the two versions of a kernel to a verdict. Only `worker` imports torch or triton."""
