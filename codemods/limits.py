"""Where generated code is given up on. Hand-written kernels stay far below each of these."""

RECURSION = 4000
"""Python frames. Following one operation takes two to four."""
TRITON_VALUES = 50_000
CUDA_VALUES = 150_000
HOST_CALLS = 2000
"""Calls that the Python helpers around one launch make in turn."""
TABLE_CHARACTERS = 65_536
"""A longer table of plain numbers is not parsed. Its tree would take 300 times its size."""
LOOP_DEPTH = 32
"""Nested loops that change one variable. Following it takes time by the cube."""
OVERFLOWS = 1000
"""Operations at risk in one kernel. Planning their casts takes time by the square."""


class TooLarge(Exception):
    pass


TOO_LARGE = (TooLarge, RecursionError, OverflowError)
