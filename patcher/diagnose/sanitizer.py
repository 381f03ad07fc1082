"""Running CUDA C++ under compute-sanitizer, and joining its report to kpatch's findings."""

import mmap
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from codemods.findings import Finding
from patcher.diagnose.linking import findings_for
from patcher.diagnose.messages import Fault, Kind, faults_in
from patcher.diagnose.process import Ended, run_watched
from patcher.diagnose.remedies import remedy
from patcher.diagnose.results import Cause, Reason, Remedy, Run
from patcher.errors import KpatchError
from patcher.survey import survey

_OPTIONS = "--tool memcheck --target-processes all --require-cuda-init no --strip-paths no --print-limit 20"
_FAR = 2**24
"""An access that is nearer than this to its allocation is more likely an index of -1 than a wrap."""
# The sanitizer's own exit status is not the program's where that ends before its first CUDA call.
_KEEP_STATUS = '"$@"; echo $? > "$0"'


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def is_cuda_program(name: str) -> bool:
    """An executable names the CUDA runtime that it links, or the driver that a static runtime loads."""
    try:
        with open(shutil.which(name) or name, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data[:4] == b"\x7fELF" and any(data.find(text) >= 0 for text in (b"libcudart.so", b"libcuda.so"))
    except (OSError, ValueError):
        return False


def run_sanitized(sanitizer: str, command: Sequence[str], folder: Path) -> tuple[Ended, list[Fault]] | None:
    """None if the sanitizer did not get as far as the command's end, and reported nothing."""
    status, log = folder / "status", f"{str(folder).replace('%', '%%')}/%p.sanitizer"
    ended = run_watched(
        [sanitizer, *_OPTIONS.split(), "--log-file", log, "/bin/sh", "-c", _KEEP_STATUS, str(status), *command], folder
    )
    faults: list[Fault] = []
    for path in sorted(folder.glob("*.sanitizer")):
        with path.open(errors="replace") as lines:
            faults += faults_in(lines)
    if ended.status is not None and status.exists():
        return replace(ended, status=int(status.read_text() or 1)), faults
    return (ended, faults) if faults or ended.status is None else None


def wrapped_offset(fault: Fault) -> tuple[int, int] | None:
    """The offset that was meant and the size of an element, if the access is 2^32 elements short of its allocation."""
    if fault.address is None or fault.allocation is None or not fault.allocation_size or not fault.size:
        return None
    # One access may hold several elements.
    for size in (size for size in (16, 8, 4, 2, 1) if size <= fault.size):
        offset, rest = divmod(fault.address - fault.allocation, size)
        if not rest and -(2**31) <= offset < -_FAR and (offset + 2**32) * size < fault.allocation_size:
            return offset + 2**32, size
    return None


def explain(run: Run, fault: Fault, repository: Path) -> None:
    """For a fault in a kernel whose launch was not watched. A finding alone is a lead; the address must bear it out."""
    run.kernel, run.error = fault.kernel or run.kernel, _described(fault)
    if not fault.kernel:
        return
    try:
        run.leads = findings_for(fault, survey([repository], None, possible=True, fixes=False))
    except KpatchError as error:
        run.notes.append(f"the repository was not read: {error}")
    if fault.kind is not Kind.LAUNCH:
        run.not_ruled_out.pop(Reason.GRID, None)
        run.ruled_out[Reason.GRID] = "the kernel started"
    casts = [finding for finding in run.leads if finding.rule == "int64-offsets"]
    if not (wrapped := wrapped_offset(fault)):
        return
    offset, size = wrapped
    arithmetic = (
        f"offset {offset:,} of {size}-byte elements wraps to {offset - 2**32:,}, the very address of the {fault.access}"
    )
    if not casts:
        run.not_ruled_out[Reason.WRAP] = f"{arithmetic}; but kpatch has no finding in {fault.kernel}"
        return
    evidence: dict[str, object] = {"value": offset, "wrapped_to": offset - 2**32, "element_size": size}
    evidence |= {"address": fault.address, "block": fault.block, "thread": fault.thread, "access_line": fault.line}
    message = f"{arithmetic}. {casts[0].message}"
    place = casts[0].path, casts[0].line
    run.causes.insert(
        0, Cause(Reason.WRAP, fault.kernel, message, place, evidence, _fix(casts, repository), None, True)
    )
    run.leads = [finding for finding in run.leads if finding is not casts[0]]
    run.not_ruled_out.clear()


def _fix(casts: Sequence[Finding], repository: Path) -> Remedy:
    """A C++ patch may have to edit a header or a launch, in another file."""
    for paths in ([finding.path for finding in casts], [repository]):
        if (found := remedy("int64-offsets", paths, lambda finding: finding.place == casts[0].place)).command:
            break
    return found


def _described(fault: Fault) -> str:
    parts = [fault.message]
    parts += [f"at {fault.file}:{fault.line}"] * bool(fault.file and fault.line)
    parts += [f"by thread {fault.thread} of block {fault.block}"] * bool(fault.block)
    if fault.distance and fault.allocation_size:
        parts.append(f"{fault.distance:,} bytes {fault.direction} an allocation of {fault.allocation_size:,}")
    return ", ".join(parts)
