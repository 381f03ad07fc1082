"""Calling CUDA's driver."""

import ctypes
from ctypes import byref, c_uint64
from functools import cache

_OUT_OF_MEMORY = 2


class DriverError(RuntimeError):
    def __init__(self, name: str, status: int) -> None:
        super().__init__(f"{name} failed: " + ("out of memory" if status == _OUT_OF_MEMORY else f"CUDA error {status}"))
        self.status = status

    @property
    def meaning(self) -> str:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(self.status, byref(text))
        return text.value.decode() if text.value else str(self)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*(c_uint64(a) if isinstance(a, int) else a for a in arguments)):
        raise DriverError(name, status)


def release(name: str, *arguments: int) -> None:
    """After a fault every call fails, and the process is about to end."""
    getattr(_library(), name)(*map(c_uint64, arguments))
