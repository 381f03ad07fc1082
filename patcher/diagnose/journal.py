"""The launches that a watched command wrote down."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

_FORMATS: dict[str, Any] = {"bool": "B", "uint8": "B", "int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_ENDS = 3


@dataclass(frozen=True)
class Element:
    value: int
    position: list[int]


@dataclass(frozen=True, eq=False)
class Tensor:
    """Offsets count elements from the tensor's first."""

    dtype: str
    shape: list[int]
    strides: list[int]
    before: int
    after: int
    """Its storage reaches from offset `-before` up to `after`."""
    storage: int = 0
    least: Element | None = None
    greatest: Element | None = None
    data: str = ""

    @property
    def bytes(self) -> int:
        """Of its storage."""
        bits = re.search(r"\d+", self.dtype)
        return (self.before + self.after) * max(int(bits[0]) // 8 if bits else 1, 1)

    def holds(self, offset: int) -> bool:
        return -self.before <= offset < self.after

    @property
    def span(self) -> tuple[int, int] | None:
        return (self.least.value, self.greatest.value) if self.least and self.greatest else None

    @cached_property
    def elements(self) -> dict[int, int]:
        """What is known to have been at each offset before the launch."""
        if self.data:
            return dict(enumerate(memoryview(base64.b64decode(self.data)).cast(_FORMATS[self.dtype])))
        ends = filter(None, (self.least, self.greatest))
        return {sum(i * step for i, step in zip(e.position, self.strides, strict=True)): e.value for e in ends}

    @cached_property
    def outliers(self) -> list[int]:
        """The offsets of the few least and greatest values, since the very least may be mere padding."""
        last = {value: offset for offset, value in self.elements.items()}
        first = {value: offset for offset, value in reversed(self.elements.items())}
        ordered = sorted(first)
        ends = (*ordered[: -_ENDS - 1 : -1], *ordered[:_ENDS])
        return list(dict.fromkeys(places[value] for places in (first, last) for value in ends))

    def position(self, offset: int) -> list[int] | None:
        """None for an offset that is in the storage but not in the tensor."""
        position = [0] * len(self.shape)
        for axis in sorted(range(len(position)), key=lambda axis: -self.strides[axis]):
            if self.strides[axis]:
                position[axis] = min(offset // self.strides[axis], self.shape[axis] - 1)
                offset -= position[axis] * self.strides[axis]
        return None if offset else position


@dataclass(frozen=True)
class BadIndex:
    argument: str
    position: list[int]
    value: int
    table: str
    valid: list[int]


@dataclass(frozen=True, eq=False)
class Launch:
    """Of a Triton kernel, or else of one of torch's index operations, which has no path or grid."""

    kernel: str
    scalars: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    path: Path | None = None
    line: int = 0
    grid: tuple[int, ...] = ()
    site: tuple[Path, int] | None = None
    process: int = 0
    number: int = 0
    """Its place among the watched launches of its process, from 1."""
    interpreted: bool = False
    bad_index: BadIndex | None = None
    error: str | None = None
    unfinished: bool = False
    """Its process ended while it ran."""


@dataclass
class Journal:
    launches: list[Launch] = field(default_factory=list)
    last: list[Launch] = field(default_factory=list)
    """The last launch of each thread."""
    remarks: list[str] = field(default_factory=list)
    python: bool = False
    """Whether any Python process loaded the hooks."""


def read_journal(folder: Path) -> Journal:
    journal = Journal(python=(folder / "python").exists())
    for path in sorted(folder.glob("*.journal")):
        for entry in _entries(path.read_bytes().splitlines()):
            if "remark" in entry:
                journal.remarks.append(entry["remark"])
            else:
                journal.launches.append(launch_of(entry))
    for path in sorted(folder.glob("*.last"), key=lambda path: path.stat().st_mtime_ns):
        line = path.read_bytes().partition(b"\n")[0]
        journal.last += [launch_of(entry | {"unfinished": line[:1] == b"R"}) for entry in _entries([line[1:]])]
    journal.launches += [launch for launch in journal.last if launch.unfinished]
    return journal


def _entries(lines: list[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            yield json.loads(line)
        except ValueError:
            continue  # Its process was killed as it wrote.


def launch_of(entry: dict[str, Any]) -> Launch:
    tensors = {
        name: Tensor(**fields | {end: Element(**fields[end]) for end in ("least", "greatest") if end in fields})
        for name, fields in entry["tensors"].items()
    }
    typed: dict[str, Any] = {
        "tensors": tensors,
        "path": Path(entry["path"]) if "path" in entry else None,
        "grid": tuple(entry.get("grid", ())),
        "site": entry["site"] and (Path(entry["site"][0]), entry["site"][1]),
        "bad_index": BadIndex(**entry["bad_index"]) if "bad_index" in entry else None,
    }
    return Launch(**entry | typed)
