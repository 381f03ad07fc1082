"""Checking CUDA and HIP patches: building both versions, and planning their launches."""
