"""The tensors of a trial, and launching a kernel on them."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from patcher.verify.jobs import Buffer, Call, Trial
from patcher.verify.worker.loading import scalar_arguments

Tensor = Any
Contents = dict[str, Tensor]


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor."""

    address: int
    dtype: Any
    extent: int

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.extent


@dataclass
class Memory:
    arguments: Mapping[str, Any]
    regions: Contents
    """Flat views of all that the kernel may touch."""

    def launch(self, kernel: Any, call: Any) -> Any:
        return kernel[call.grid](**self.arguments, **scalar_arguments(call), **call.options)

    def snapshot(self) -> Contents:
        return {name: region.clone() for name, region in self.regions.items()}

    def run(self, kernel: Any, call: Any, initial: Contents) -> Contents:
        for name, region in self.regions.items():
            region.copy_(initial[name])
        self.launch(kernel, call)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return self.snapshot()


def dispatch(kernel: Any, call: Call, buffers: Mapping[str, Buffer]) -> Callable[[], Any]:
    """All of a launch but the launch itself, which needs no memory. Calling it gives the compiled kernel."""
    pointers = {name: Pointer(0, getattr(torch, buffer.dtype), buffer.size) for name, buffer in buffers.items()}
    return partial(kernel.run, **pointers, **scalar_arguments(call), **call.options, grid=call.grid, warmup=True)


def prepare(kernel: Any, call: Call, buffers: Mapping[str, Buffer]) -> Any:
    """Compile and load a kernel without running anything on the GPU."""
    compiled = dispatch(kernel, call, buffers)()
    compiled[call.grid]
    return compiled


def allocate(trial: Trial, device: str) -> Memory:
    if trial.recording:
        return _recorded(trial.recording, trial.buffers, device)
    regions = {name: filled(name, buffer, device) for name, buffer in trial.buffers.items()}
    return Memory({name: regions[name][buffer.before :] for name, buffer in trial.buffers.items()}, regions)


def filled(name: str, buffer: Buffer, device: str) -> Tensor:
    dtype, count = getattr(torch, buffer.dtype), buffer.before + buffer.size
    if buffer.columns:
        table = torch.zeros(count, dtype=torch.int64, device=device)
        for offset, column in enumerate(buffer.columns):
            entries = table[buffer.before + offset :: len(buffer.columns)]
            rows = torch.arange(len(entries), device=device)
            entries.copy_(column.start + column.step * (rows // column.divisor % column.modulus))
            if column.sentinel is not None:
                entries[1::2] = column.sentinel
        return table.to(dtype)
    seeded = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    if not dtype.is_floating_point:
        return torch.randint(
            0, 2 if dtype is torch.bool else 128, (count,), generator=seeded, device=device, dtype=dtype
        )
    # Small values keep long recurrences finite.
    data = torch.empty(count, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device)
    return data.uniform_(0.01 if buffer.positive else -0.25, 0.25, generator=seeded).to(dtype)


def _recorded(path: str, buffers: Mapping[str, Buffer], device: str) -> Memory:
    """A kernel sees only a pointer, so each argument is its storage from its own offset on."""
    saved = torch.load(path, map_location=device, weights_only=True)
    arguments: Contents = {}
    regions: dict[int, tuple[str, Tensor]] = {}
    for name, (index, offset) in saved["views"].items():
        storage = saved["storages"][index]
        dtype = getattr(torch, buffers[name].dtype)
        whole = storage[: len(storage) // dtype.itemsize * dtype.itemsize].view(dtype)
        arguments[name] = whole[offset:]
        regions.setdefault(index, (name, whole))
    return Memory(arguments, dict(regions.values()))
