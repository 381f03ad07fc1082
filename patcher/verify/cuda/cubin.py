"""Reading a kernel's machine code from a cubin, which is a 64-bit ELF file."""

import struct
from functools import lru_cache

_MAGIC = b"\x7fELF\x02\x01"


def machine_code(cubin: bytes, symbol: str) -> bytes | None:
    """It holds the functions that the kernel calls, and no names."""
    return _sections(cubin).get(f".text.{symbol}".encode())


@lru_cache(maxsize=4)
def _sections(cubin: bytes) -> dict[bytes, bytes]:
    if not cubin.startswith(_MAGIC):
        return {}
    table, size, count, names_index = struct.unpack_from("<Q10xHHH", cubin, 0x28)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    names = headers[names_index][1] if names_index < count else None
    if names is None:
        return {}
    return {
        cubin[names + name : cubin.index(0, names + name)]: cubin[start : start + length]
        for name, start, length in headers
    }
