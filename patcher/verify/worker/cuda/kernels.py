"""Loading a job's programs, as they were built or instrumented, and launching them."""

import ctypes
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from ctypes import byref, c_uint64
from enum import Enum
from pathlib import Path

import torch

from patcher.verify.cuda import instrument
from patcher.verify.cuda.jobs import Job, Launch, Program, Triple
from patcher.verify.cuda.ptx import Entry, entries
from patcher.verify.worker import driver
from patcher.verify.worker.results import Inconclusive
from patcher.verify.worker.stages import COMPILE_SECONDS, Progress

_INVALID_VALUE, _OUT_OF_RESOURCES = 1, 701
_MAX_DYNAMIC_SHARED = 8


class Refused(Inconclusive):
    """The driver did not accept a launch. Unlike a fault, that leaves the context usable."""


class Form(Enum):
    REAL = "real"
    WINDOWED = "windowed"
    FOLDED = "folded"


class Kernel:
    def __init__(self, program: Program, sizes: tuple[int, ...], module: int) -> None:
        self._slots, self._sizes, self._module = program.slots, sizes, module
        self._function, self._shared_bytes = c_uint64(), ctypes.c_int()
        driver.call("cuModuleGetFunction", byref(self._function), module, program.entry.encode())
        driver.call("cuFuncGetAttribute", byref(self._shared_bytes), _MAX_DYNAMIC_SHARED, self._function)

    def set_control(self, control: bytes) -> None:
        address = c_uint64()
        driver.call("cuModuleGetGlobal_v2", byref(address), None, self._module, instrument.CONTROL.encode())
        driver.call("cuMemcpyHtoDAsync_v2", address, control, len(control), _stream())

    def launch(self, launch: Launch, grid: Triple, pointers: Mapping[str, int]) -> None:
        parameters = [ctypes.create_string_buffer(size) for size in self._sizes]
        for slot in self._slots:
            value = (pointers if slot.format == "P" else launch.scalars).get(slot.name, 0)
            packed = _packed(slot.format, value)
            memoryview(parameters[slot.parameter]).cast("B")[slot.offset : slot.offset + len(packed)] = packed
        addresses = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        # The driver would see only the low 32 bits of a count.
        shape = [min(count, 2**32 - 1) for count in (*grid, *launch.block)]
        try:
            if launch.shared_bytes > self._shared_bytes.value:
                driver.call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED, launch.shared_bytes)
                self._shared_bytes.value = launch.shared_bytes
            driver.call("cuLaunchKernel", self._function, *shape, launch.shared_bytes, _stream(), addresses, None)
        except driver.DriverError as error:
            if error.status not in (_INVALID_VALUE, _OUT_OF_RESOURCES):
                raise RuntimeError(error.meaning) from None
            what = f"a grid of {spelled(grid)} with blocks of {spelled(launch.block)}"
            raise Refused(f"the driver refuses {what} ({error.meaning})") from None


class Kernels(ExitStack):
    """They stay loaded until this closes."""

    def __init__(self, job: Job, arch: str, progress: Progress) -> None:
        super().__init__()
        self.job, self._arch, self._progress = job, arch, progress
        self._loaded: dict[tuple[int, Form], Kernel] = {}
        # The driver needs a current context, which torch makes on first use.
        torch.zeros(1, device="cuda")

    def entry(self, launch: Launch) -> Entry:
        program = self.job.programs[launch.program]
        return next(entry for entry in entries(program.ptx) if entry.symbol == program.entry)

    def load(self, form: Form, *launches: Launch) -> None:
        """A stage of its own, so that a slow assembler is not taken for a kernel that hangs."""
        for launch in launches:
            if (launch.program, form) not in self._loaded:
                self._progress.stage("loading the kernel", 2 * COMPILE_SECONDS)
                program = self.job.programs[launch.program]
                module = self._module(self._image(program, form))
                self._loaded[launch.program, form] = Kernel(program, self.entry(launch).parameter_sizes, module)

    def get(self, form: Form, launch: Launch) -> Kernel:
        return self._loaded[launch.program, form]

    def _image(self, program: Program, form: Form) -> bytes:
        if form is Form.REAL:
            return program.cubin
        ptx = instrument.fold(program.ptx, self.job.lines) if form is Form.FOLDED else instrument.window(program.ptx)
        # The driver can assemble PTX too, but none from a toolkit newer than itself.
        if not (ptxas := shutil.which("ptxas")):
            return ptx.encode()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(ptx, "utf-8")
            arch = self._arch + "a" * (f".target {self._arch}a" in ptx)
            command = [ptxas, f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
            failed = subprocess.run(command, cwd=folder, capture_output=True).returncode
            return ptx.encode() if failed else Path(folder, "kernel.cubin").read_bytes()

    def _module(self, image: bytes) -> int:
        module = c_uint64()
        try:
            driver.call("cuModuleLoadData", byref(module), image)
        except driver.DriverError as error:
            raise RuntimeError(error.meaning) from None
        self.callback(driver.release, "cuModuleUnload", module.value)
        return module.value


def spelled(counts: Triple) -> str:
    return " × ".join(f"{count:,}" for count in counts)


def _stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def _packed(format: str, value: int | float) -> bytes:
    """An integer that does not fit is cut short, as it is by a launch in C++."""
    if format in "efd?":
        return struct.pack(format, value)
    size = struct.calcsize(format)
    return (int(value) % (1 << 8 * size)).to_bytes(size, "little")
