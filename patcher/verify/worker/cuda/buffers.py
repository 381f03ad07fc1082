"""The memory of a launch: folded, which fits any launch and measures it, or real, of the size that was measured."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from patcher.verify.cuda import instrument
from patcher.verify.cuda.jobs import INDEX_MODULUS, PERIOD, Data, Fill, Launch, Triple, Window
from patcher.verify.jobs import Buffer
from patcher.verify.worker.cuda.kernels import Form, Kernels
from patcher.verify.worker.memory import Contents, Memory, Tensor, filled

GRID_LIMITS = (2**31 - 1, 65535, 65535)
# torch can do little with these.
_SIGNED = {"uint16": "int16", "uint32": "int32", "uint64": "int64"}

Call = Launch | Sequence[Window]
"""A launch of the code as it was built, or windows that run one after another."""


@dataclass(frozen=True)
class Footprint:
    """The bytes of a buffer that were touched, counted from its pointer and rounded outwards."""

    start: int = 0
    end: int = 0
    written: bool = False

    @property
    def size(self) -> int:
        return self.end - self.start


def whole(launch: Launch) -> list[Window]:
    return [Window(launch, (0, 0, 0), launch.grid)]


def pieces(launch: Launch, most: Triple) -> Iterator[Window]:
    """Windows that cover the grid, in the order of its blocks."""
    (nx, ny, nz), (mx, my, mz) = launch.grid, most
    for z, y, x in itertools.product(range(0, nz, mz), range(0, ny, my), range(0, nx, mx)):
        yield Window(launch, (x, y, z), (min(mx, nx - x), min(my, ny - y), min(mz, nz - z)))


@dataclass
class Real(Memory):
    allocated: Contents
    """Holds on to the buffers that are not among the regions."""

    def launch(self, kernel: Kernels, call: Call) -> None:
        if isinstance(call, Launch):
            kernel.get(Form.REAL, call).launch(call, call.grid, self.arguments)
            return
        for window in call:
            windowed = kernel.get(Form.WINDOWED, window.launch)
            windowed.set_control(instrument.control(window.first, window.launch.grid))
            windowed.launch(window.launch, window.count, self.arguments)


class Folded(Memory):
    """Its marks add up over all its launches."""

    def __init__(self, buffers: Mapping[str, Data], lines: int) -> None:
        self._patterns = {name: _pattern(name, data) for name, data in buffers.items()}
        self._arena = torch.zeros((len(buffers) + 1) * PERIOD + instrument.OVERRUN, dtype=torch.uint8, device="cuda")
        self._marks = torch.tensor([instrument.UNMARKED] * (len(buffers) + 1), dtype=torch.int64, device="cuda")
        self._lines = torch.zeros(lines + 1, dtype=torch.int32, device="cuda")
        parts = zip(self._patterns.items(), self._arena.split(PERIOD), strict=False)
        regions = {name: part.view(pattern.dtype).copy_(pattern) for (name, pattern), part in parts}
        super().__init__({name: instrument.pointer(index) for index, name in enumerate(buffers)}, regions)

    def launch(self, kernel: Kernels, call: Sequence[Window]) -> None:
        addresses = self._arena.data_ptr(), self._marks.data_ptr(), self._lines.data_ptr()
        for window in call:
            folded = kernel.get(Form.FOLDED, window.launch)
            folded.set_control(instrument.control(window.first, window.launch.grid, *addresses, len(self.regions)))
            self._add(window.added, 1)
            folded.launch(window.launch, window.count, self.arguments)
            self._add(window.added, -1)

    def _add(self, added: Mapping[str, int], sign: int) -> None:
        for name, number in added.items():
            half = 2 ** (8 * self.regions[name].element_size() - 1)
            self.regions[name].add_((sign * number + half) % (2 * half) - half)

    def measure(self, kernels: Kernels, call: Sequence[Window]) -> frozenset[int]:
        """Runs it on fresh data, and gives the indices of the job's lines that it ran."""
        self._lines.zero_()
        self.run(kernels, call, self._patterns)
        return frozenset(self._lines.nonzero().flatten().tolist())

    def footprints(self) -> dict[str, Footprint]:
        return dict(zip(self.regions, itertools.starmap(_footprint, self._marks.tolist()), strict=False))

    def extent(self) -> float:
        """The bytes that real buffers would need. None would do for an address that belongs to no buffer."""
        *buffers, spare = itertools.starmap(_footprint, self._marks.tolist())
        return float("inf") if spare.size else sum(footprint.size for footprint in buffers)

    def unfolded(self, only_written: bool = False) -> Real:
        """Each byte starts out as it does here, so that an index which is loaded leads to the place that was marked."""
        pointers, tensors, footprints = {}, {}, self.footprints()
        for name, footprint in footprints.items():
            start, size = footprint.start - instrument.OVERRUN, footprint.size + 2 * instrument.OVERRUN
            period = self._patterns[name].view(torch.uint8).roll(-start % PERIOD)[:size]
            tensors[name] = period.repeat(-(-size // PERIOD))[:size].view(self._patterns[name].dtype)
            pointers[name] = tensors[name].data_ptr() - start
        return Real(pointers, {n: t for n, t in tensors.items() if footprints[n].written or not only_written}, tensors)


def _footprint(lowest: int, highest: int, written: int, _: int) -> Footprint:
    if lowest > highest:
        return Footprint()
    return Footprint(instrument.offset_of(lowest), instrument.offset_of(highest + 1), bool(written))


def _pattern(name: str, data: Data) -> Tensor:
    dtype = _SIGNED.get(data.dtype, data.dtype)
    count = PERIOD // getattr(torch, dtype).itemsize
    if data.fill is Fill.RANDOM:
        return filled(name, Buffer(dtype, count), "cuda")
    modulus = INDEX_MODULUS if data.fill is Fill.INDICES else 1
    return (torch.arange(count, device="cuda") % modulus).to(getattr(torch, dtype))
