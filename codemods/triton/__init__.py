"""Triton kernels and their launches, the flow of values through them, and the rules built on that."""
