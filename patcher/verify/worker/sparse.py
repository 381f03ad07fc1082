"""Tensors that span many gigabytes of addresses and hardly any memory, through CUDA's virtual memory calls."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_uint64
from types import SimpleNamespace

import torch

from codemods.core.integers import INT32_LIMIT
from patcher.verify.jobs import Buffer, Placement, Spread
from patcher.verify.worker import driver
from patcher.verify.worker.memory import Memory, Pointer, Tensor

_PAGE = 2**21
_FILLER = 2**28
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _view(address: int, size: int) -> Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class AddressSpace(ExitStack):
    """Everything below a buffer's data is one block of filler, mapped over and over.

    The rows before the data read and write that. So does an offset that wraps, which therefore gives wrong bytes
    instead of a fault that would cost a worker.
    """

    def __init__(self) -> None:
        super().__init__()
        self._device = torch.cuda.current_device()
        self._fillers: dict[bool, int] = {}

    def _create(self, size: int, scope: ExitStack) -> int:
        handle = c_uint64()
        driver.call("cuMemCreate", byref(handle), size, (ctypes.c_int * 8)(_PINNED, 0, _ON_DEVICE, self._device), 0)
        scope.callback(driver.release, "cuMemRelease", handle.value)
        return handle.value

    def _reserve(self, size: int, scope: ExitStack) -> int:
        address = c_uint64()
        driver.call("cuMemAddressReserve", byref(address), size, _PAGE, 0, 0)
        scope.callback(driver.release, "cuMemAddressFree", address.value, size)
        return address.value

    def _map(self, address: int, size: int, handle: int, scope: ExitStack, times: int = 1) -> None:
        for start in range(address, address + times * size, size):
            driver.call("cuMemMap", start, size, 0, handle, 0)
        scope.callback(driver.release, "cuMemUnmap", address, times * size)
        driver.call(
            "cuMemSetAccess", address, times * size, (ctypes.c_int * 3)(_ON_DEVICE, self._device, _READ_WRITE), 1
        )

    def _filler(self, written: bool) -> int:
        """Inputs have a filler of their own, which stays zero and so holds only valid indices."""
        if written not in self._fillers:
            self._fillers[written] = self._create(_FILLER, self)
            address = self._reserve(_FILLER, self)
            self._map(address, _FILLER, self._fillers[written], self)
            _view(address, _FILLER).zero_()
        return self._fillers[written]

    def lay_out(self, spread: Spread, may_wrap: bool, scope: ExitStack) -> Memory:
        """The memory is valid until `scope` closes."""
        placed = {
            name: self._place(buffer, spread.placements.get(name, Placement()), may_wrap, scope)
            for name, buffer in spread.trial.buffers.items()
        }
        return Memory(
            {name: pointer for name, (pointer, _) in placed.items()}, {name: r for name, (_, r) in placed.items()}
        )

    def _place(self, buffer: Buffer, placement: Placement, may_wrap: bool, scope: ExitStack) -> tuple[object, Tensor]:
        dtype, count = getattr(torch, buffer.dtype), buffer.before + buffer.size
        if not placement.shift and not placement.period:
            region = torch.empty(count, dtype=dtype, device="cuda")
            return region[buffer.before :], region
        width = dtype.itemsize
        size, period = _round_up(count * width, _PAGE), placement.period * width
        below = _round_up((placement.shift + INT32_LIMIT * may_wrap) * width, _FILLER)
        start = self._reserve(below + (len(placement.copies) - 1) * period + size, scope)
        if below:
            self._map(start, _FILLER, self._filler(buffer.written), scope, below // _FILLER)
        handle, data = self._create(size, scope), start + below - placement.copies[0] * period
        for copy in placement.copies:
            self._map(data + copy * period, size, handle, scope)
        pointer = Pointer(data + (buffer.before - placement.shift) * width, dtype, 2**62)
        return pointer, _view(data, count * width).view(dtype)
