"""What a log says about one crash."""

from dataclasses import dataclass
from enum import Enum

Triple = tuple[int, int, int]


class Kind(str, Enum):
    ILLEGAL_ADDRESS = "illegal-address"
    MISALIGNED = "misaligned-address"
    INDEX = "index-out-of-range"
    ASSERTION = "device-assertion"
    LAUNCH = "launch-refused"
    PERHAPS_LAUNCH = "launch-perhaps-refused"
    """An "invalid argument", which an oversized grid gives, but so do other calls."""
    EXCEPTION = "device-exception"
    """The kernel was stopped, and the message does not say why."""
    HARDWARE = "hardware"


class Reporter(str, Enum):
    """From the one that says least about a crash to the one that says most."""

    DRIVER = "driver"
    RUNTIME = "runtime"
    HSA = "hsa"
    KERNEL = "kernel"
    DEBUGGER = "debugger"
    SANITIZER = "compute-sanitizer"


@dataclass(frozen=True)
class Fault:
    kind: Kind
    message: str
    line_number: int
    """Of `message`, in the log."""
    reporter: Reporter = Reporter.RUNTIME
    rank: int | None = None
    kernel: str | None = None
    """Without namespaces or template arguments. Set only where the log ties the fault to it."""
    file: str | None = None
    line: int | None = None
    address: int | None = None
    gpu: str | None = None
    command: str | None = None
    test: str | None = None
    access: str | None = None
    """`read`, `write` or `atomic`, with the `size` in bytes and the memory `space`."""
    size: int | None = None
    space: str | None = None
    block: Triple | None = None
    thread: Triple | None = None
    distance: int | None = None
    """Bytes from the nearest allocation, in the `direction` `before` or `after`; 0 when `inside`."""
    direction: str | None = None
    allocation: int | None = None
    allocation_size: int | None = None
    last_launched: str | None = None
    """Launches are queued, so this may be a later kernel than the one that faulted."""
    reported_at: str | None = None
    """The host code that noticed, which need not be the code that launched the kernel."""
    rocm: bool = False
    echoes: int = 0
    """Further messages about the same crash."""
