"""The words in which runtimes, drivers, sanitizers and debuggers report a fault."""

import re
from dataclasses import dataclass, replace

from patcher.diagnose.log_faults import Fault, Kind, Reporter, Triple
from patcher.diagnose.log_lines import Line
from patcher.diagnose.log_names import base_name

CUES = (
    *("CUDA", "HSA_", "Memory ", "Xid", "Error", "ssertion", "========= ", "AMDGPU ", "SIG"),
    *("was encountered", "ed address", "ge fault", "VM fault", "gered", "ch failure", "guration arg"),
    "invalid argument",
)
"""Every message below holds one of these, so that most lines are passed over at once."""

_TRIPLE = r"(\d{1,10}), ?(\d{1,10}), ?(\d{1,10})"
_HEX = r"(0x[0-9a-fA-F]{1,16}|\(nil\))"
_MESSAGES = [
    (reporter, kind, re.compile(pattern))
    for reporter, kind, pattern in (
        (Reporter.SANITIZER, Kind.ILLEGAL_ADDRESS, r"========= (?:Invalid __\w+__ |Out-of-range |Warp illegal addr)"),
        (Reporter.SANITIZER, Kind.MISALIGNED, r"========= (?:Warp m|M)isaligned "),
        (Reporter.DEBUGGER, Kind.ILLEGAL_ADDRESS, r"CUDA(?: Exception:|_EXCEPTION_\d+,) \w+ (?:Illegal Ad|Out|MMU)"),
        (Reporter.DEBUGGER, Kind.MISALIGNED, r"CUDA(?: Exception:|_EXCEPTION_\d+,) \w+ Misaligned"),
        (Reporter.DEBUGGER, Kind.ASSERTION, r"CUDA(?: Exception:|_EXCEPTION_\d+,) Warp Assert"),
        (Reporter.DEBUGGER, Kind.EXCEPTION, r"CUDA(?: Exception:|_EXCEPTION_\d+,) \w"),
        (Reporter.DEBUGGER, Kind.ILLEGAL_ADDRESS, r"received signal SIG(?:SEGV|BUS)"),
        (
            Reporter.HSA,
            Kind.ILLEGAL_ADDRESS,
            r"Memory access fault by GPU node-(?P<where>\d+)(?P<which>.{0,45} on address \S{1,18}\.)?",
        ),
        (Reporter.HSA, Kind.ILLEGAL_ADDRESS, r"Memory Fault Error \[|HSA_STATUS_ERROR_MEMORY_(?:APERTURE_\w+|FAULT):"),
        (Reporter.HSA, Kind.EXCEPTION, r"HSA_STATUS_ERROR_(?:EXCEPTION|ILLEGAL_INSTRUCTION):"),
        (Reporter.DRIVER, Kind.HARDWARE, r"NVRM: Xid \([^)]{1,30}\): (?:48|64|74|79|95|119|120|140),"),
        (
            Reporter.DRIVER,
            Kind.EXCEPTION,
            r"NVRM: Xid \((?P<where>[^)]{1,30})\): (?:13|31|43),(?: pid=(?P<which>\d+))?",
        ),
        (
            Reporter.DRIVER,
            Kind.ILLEGAL_ADDRESS,
            r"amdgpu (?P<where>[\w:.]{1,20}) .{0,40}(?:page|VM) fault \(.{0,60}?pasid[: ](?P<which>\d+)",
        ),
        (
            Reporter.RUNTIME,
            Kind.ILLEGAL_ADDRESS,
            r"an illegal memory access was encountered|: an illegal mem[a-z ]*\.\.\.",
        ),
        (Reporter.RUNTIME, Kind.ILLEGAL_ADDRESS, r"(?:cuda|hip)ErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS"),
        (Reporter.RUNTIME, Kind.MISALIGNED, r"(?:CUDA|HIP|cuda|GPU).{0,60}misaligned address"),
        (Reporter.RUNTIME, Kind.MISALIGNED, r"cudaErrorMisalignedAddress|CUDA_ERROR_MISALIGNED_ADDRESS"),
        (Reporter.RUNTIME, Kind.ASSERTION, r"device-side assert triggered|(?:cuda|hip)ErrorAssert|CUDA_ERROR_ASSERT"),
        (Reporter.RUNTIME, Kind.EXCEPTION, r"unspecified launch failure|an illegal instruction was encountered"),
        (Reporter.RUNTIME, Kind.EXCEPTION, r"(?:cuda|hip)ErrorLaunchFailure|CUDA_ERROR_LAUNCH_FAILED"),
        (Reporter.RUNTIME, Kind.HARDWARE, r"uncorrectable (?:ECC|NVLink) error (?:encountered|detected during)"),
        (Reporter.RUNTIME, Kind.LAUNCH, r"invalid configuration argument|(?:cuda|hip)ErrorInvalidConfiguration"),
        (Reporter.RUNTIME, Kind.LAUNCH, r"Triton Error \[(?:CUDA|HIP)\]: .{0,30}invalid argument"),
        (
            Reporter.RUNTIME,
            Kind.PERHAPS_LAUNCH,
            r"(?i:\b(?:CUDA|HIP|ROCm) (?:\w+ )?(?:error|failure|failed)\b).{0,200}invalid argument"
            r"|(?:(?:cuda|hip)ErrorInvalidValue|CUDA_ERROR_INVALID_VALUE|GPUassert): invalid argument"
            r"|invalid argument.{0,30}(?:cu|cuda|hip)LaunchKernel",
        ),
    )
]
# Source code in a traceback or a compiler's warning, and PyTorch's pointer to the manual.
_QUOTED = re.compile(
    r"(?:>\s+)?(?:(?:if|elif|with|raise|assert|except|case|return|echo|grep|def)[ (]|# |//|\d+ \| |Search for `)"
    r"|\S+: (?:warning|note): |[^\s:]+::\S+ (?:PASSED|SKIPPED|XFAIL)|\w+ = |-- "
)
_ROCM = re.compile(r"\bHIP\b|hip[A-Z]|ROCm|amdgpu")
_ADDRESS = re.compile(rf"(?:on address|faulting addr:|starting at address|Access (?:to|at)|Address) {_HEX}(?=\W)")
_XID_ADDRESS = re.compile(r"faulted @ (0x[0-9a-f_]{1,20})")
_ACCESS = re.compile(r"Invalid __(\w+)__ (\S+) of size (\d{1,9})")
_NAMED = re.compile(r", kernel: (.+)\]")
_ASSERTION = re.compile(rf"block: \[{_TRIPLE}\], thread: \[{_TRIPLE}\] Assertion |Device-side assertion ")
_ASSERTION_PLACE = re.compile(r"(?<!\S)(\S+):(\d{1,9}): (.*)")
_INDEX_CHECK = re.compile(
    r"index out of (?:bounds|range)|(?:[iI]ndex|[iI]dx|ind|target\w*|\bt)\w{0,12} <=? |[iI]nd(?:ex|ices).{0,40}out of"
)

_SANITIZER_FRAME = re.compile(r"=========\s+(at |Device Frame: ?)(.*)")
_OLD_FRAME = re.compile(r"(?:0x[0-9a-f]+ in )?(?:((?:[A-Z]:)?[^:<(]+):(\d{1,9}):)?(.*)")
_NEW_FRAME = re.compile(r"(.*)\+0x[0-9a-f]+(?: in (.+):(\d{1,9}))?$")
_BY_THREAD = re.compile(rf"by thread \({_TRIPLE}\) in block \({_TRIPLE}\)")
_NEAREST = re.compile(
    rf"is (?:(\d[\d,.]{{0,26}}) bytes? )?(before|after|inside) the nearest allocation at {_HEX} "
    r"of size (\d[\d,.]{0,26})"
)
_FOCUS = re.compile(
    rf"CUDA kernel \d+, grid \d+, block \({_TRIPLE}\), thread \({_TRIPLE}\)"
    rf"|AMDGPU (?:Lane|Wave) \S+ \({_TRIPLE}\)(?:\[{_TRIPLE}\])?"
)
_GDB_FRAME = re.compile(r"(?:#(\d+) +)?(?:0x[0-9a-f]+ in |(?=[\w:]+(?:<.*>)? ?\(\S*[=)]))(.*)")
_GDB_PLACE = re.compile(r"(?:\) |^)at (\S+):(\d{1,9})$")
_GGML_PLACE = re.compile(r"current device: -?\d+, in function (\S+ at \S+)")


@dataclass(frozen=True)
class Sighting:
    """One message about a fault, which may be an echo of another."""

    fault: Fault
    where: str | None = None
    which: str | None = None
    """A process dies of its first fault, so another `which` on the same device `where` is another crash."""
    on_device: bool = True
    """A debugger reports the host's signals in the same words as a wave's."""


def sighting_in(line: Line) -> Sighting | None:
    if _QUOTED.match(line.text):
        return None
    if assertion := _ASSERTION.search(line.text):
        return Sighting(_failed_assertion(line, assertion))
    for reporter, kind, pattern in _MESSAGES:
        if found := pattern.search(line.text):
            rocm = reporter is Reporter.HSA or bool(_ROCM.search(line.text))
            fault = Fault(kind, _excerpt(line.text, found.start()), line.number, reporter, line.rank, rocm=rocm)
            fault, parts = _with_headline(fault, line.text), found.groupdict()
            return Sighting(fault, parts.get("where"), parts.get("which"), "signal SIG" not in found[0])
    return None


def continued(sighting: Sighting, text: str) -> Sighting:
    """With what a later line from the same process adds."""
    fault = sighting.fault
    if fault.reporter is Reporter.DEBUGGER:
        return _with_debugger_line(sighting, text)
    if fault.reporter is Reporter.SANITIZER and text.startswith("========="):
        return replace(sighting, fault=_with_sanitizer_line(fault, text))
    if fault.reporter is Reporter.DRIVER and fault.address is None and "in page starting" in text:
        return replace(sighting, fault=replace(fault, address=_address(text)))
    if fault.reporter is Reporter.RUNTIME and (place := _GGML_PLACE.match(text)):
        return replace(sighting, fault=replace(fault, reported_at=place[1][:300]))
    return sighting


def _excerpt(text: str, start: int) -> str:
    return text[0 if start < 160 else start :][:400].removeprefix("========= ").removeprefix("E  ").strip()


def _address(text: str) -> int | None:
    if found := _ADDRESS.search(text) or _XID_ADDRESS.search(text):
        return int("0" + found[1].replace("(nil)", "").removeprefix("0x").replace("_", ""), 16)
    return None


def _triple(found: re.Match[str], first: int) -> Triple | None:
    return (int(found[first]), int(found[first + 1]), int(found[first + 2])) if found[first] else None


def _with_headline(fault: Fault, text: str) -> Fault:
    if fault.reporter is Reporter.RUNTIME:
        return fault
    if access := _ACCESS.search(text):
        return replace(fault, space=access[1][:20], access=access[2][:20], size=int(access[3]))
    kind = fault.kind
    if fault.reporter is Reporter.DRIVER and re.search(r"\): 31,|Out Of Range Address|Misaligned Address", text):
        kind = Kind.MISALIGNED if "Misaligned" in text else Kind.ILLEGAL_ADDRESS
    named = _NAMED.search(text)
    return replace(fault, kind=kind, address=_address(text), kernel=base_name(named[1]) if named else None)


def _failed_assertion(line: Line, found: re.Match[str]) -> Fault:
    condition = line.text[found.end() :][:400]
    place = _ASSERTION_PLACE.search(line.text[: found.start()])
    function = base_name(place[3].rstrip(": ")) if place else None
    return Fault(
        Kind.INDEX if _INDEX_CHECK.search(condition) else Kind.ASSERTION,
        f"Assertion {condition}",
        line.number,
        Reporter.KERNEL,
        line.rank,
        kernel=None if function == "unknown" else function,
        file=place[1][-300:] if place else None,
        line=int(place[2]) if place else None,
        block=_triple(found, 1),
        thread=_triple(found, 4),
        rocm=not found[1],
    )


def _with_sanitizer_line(fault: Fault, text: str) -> Fault:
    if frame := _SANITIZER_FRAME.match(text):
        file = line = function = None
        if new := _NEW_FRAME.match(frame[2]):
            function, file, line = new.groups()
        elif old := _OLD_FRAME.match(frame[2]):
            file, line, function = old.groups()
        # Frames run from the access outwards, so the last is the kernel.
        fault = replace(fault, kernel=base_name(function or "") or fault.kernel)
        return replace(fault, file=file[-300:], line=int(line)) if file and line and not fault.file else fault
    if by := _BY_THREAD.search(text):
        return replace(fault, thread=_triple(by, 1), block=_triple(by, 4))
    if near := _NEAREST.search(text):
        distance, size = (int(re.sub(r"\D", "", number or "0")) for number in (near[1], near[4]))
        start = 0 if near[3] == "(nil)" else int(near[3], 16)
        return replace(fault, distance=distance, direction=near[2], allocation=start, allocation_size=size)
    if (address := _address(text)) is not None:
        return replace(fault, address=address, kind=Kind.MISALIGNED if "is misaligned" in text else fault.kind)
    return fault


def _with_debugger_line(sighting: Sighting, text: str) -> Sighting:
    fault = sighting.fault
    if fault.block is None:
        if not (focus := _FOCUS.search(text)):
            return sighting
        first = 1 if focus[1] else 7
        fault = replace(fault, block=_triple(focus, first), thread=_triple(focus, first + 3), rocm=first == 7)
        return replace(sighting, fault=fault, on_device=True)
    # A backtrace runs outwards to the kernel, which cuda-gdb marks with its grid.
    if (frame := _GDB_FRAME.match(text)) and (fault.kernel is None or "<<<" in text or (fault.rocm and frame[1])):
        fault = replace(fault, kernel=base_name(frame[2]) or fault.kernel)
    if fault.file is None and (place := _GDB_PLACE.search(text)):
        fault = replace(fault, file=place[1][-300:], line=int(place[2]))
    return replace(sighting, fault=fault)
