"""Reading a large project in parts, so that each can have a core to itself and its memory can go when it ends.

A part knows only its own files' kernels. That gives the right patch unless the patch changes code that a kernel of
another part runs. The few kernels for which it does are read again, together, under that patch's rule.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from codemods.cuda import analysis as cuda
from codemods.findings import Skipped
from codemods.groups import grouped
from codemods.patches import KernelId, Patch
from codemods.project import Project, is_cpp
from codemods.request import Request
from codemods.rules import release_atomics
from codemods.search import patches_for, patches_in_part
from codemods.triton import analysis as triton

PART_BYTES = 500_000
"""Of files with kernels. Reading them takes about 200 times that in memory."""
_DEVICE_CODE = re.compile(cuda.DEVICE_CODE.pattern.encode())
_Piece = TypeVar("_Piece", Path, KernelId)


@dataclass(frozen=True)
class Reading:
    patches: list[Patch]
    runs: dict[KernelId, frozenset[object]]
    """For each kernel, its functions and the C++ macros in them, as `Patch.changes` names those."""
    files: dict[KernelId, frozenset[Path]]
    """Where its code and its launches are."""
    unlaunched: frozenset[KernelId]
    """These may be the helpers of another part."""
    skipped: list[Skipped]


RunAll = Callable[[Sequence[Callable[[], Reading]]], list[Reading]]
_Find = Callable[[Project, Sequence[triton.Kernel], Sequence[cuda.Kernel], Request], list[Patch]]


def split(project: Project, paths: Iterable[Path], cores: int) -> list[list[Path]]:
    """Neighbours stay together, since they share helpers and headers."""
    holding = [p for p in sorted(paths, key=lambda p: (is_cpp(p), p)) if may_hold_kernels(p, project.files.get(p, b""))]
    total = sum(len(project.files[path]) for path in holding)
    count = max(math.ceil(total / PART_BYTES), min(cores, 4 * total // PART_BYTES), 1)
    parts: dict[int, list[Path]] = {}
    before = 0
    for path in holding:
        parts.setdefault(before * count // total, []).append(path)
        before += len(project.files[path])
    return list(parts.values())


def may_hold_kernels(path: Path, data: bytes) -> bool:
    return bool(_DEVICE_CODE.search(data)) if is_cpp(path) else triton.may_hold_kernels(data)


def read_parts(
    project: Project, request: Request, rules: Collection[str], parts: Sequence[Sequence[Path]], run_all: RunAll
) -> Reading:
    """Patches that come without candidates get them from `replanned`."""
    if len(parts) <= 1:
        return _read_files(project, request, partial(patches_for, rules=rules), parts[0] if parts else ())
    if not is_cpp(parts[0][0]):
        triton.prepare_for_many(project)
    if is_cpp(parts[-1][-1]):
        project.sources.prepare_for_many()
    find = partial(patches_in_part, rules=rules)
    readings = run_all([partial(_read_files, project, request, find, part) for part in parts])
    runs = {kernel: code for reading in readings for kernel, code in reading.runs.items()}
    helpers = _helpers(readings)
    patches: list[Patch] = []
    tasks: list[Callable[[], Reading]] = []
    for rule in rules:
        found = [[patch for patch in reading.patches if patch.rule == rule] for reading in readings]
        tangles = _tangles(readings, found, helpers)
        redone = helpers.union(*tangles)
        patches += (patch for own in found for patch in own if redone.isdisjoint(patch.kernels))
        # In the order of the source, which decides whose name a finding in a shared helper bears.
        groups = ([kernel for kernel in runs if kernel in tangle and kernel not in helpers] for tangle in tangles)
        under_rule = partial(patches_in_part, rules=[rule])
        tasks += (partial(_read_kernels, project, request, under_rule, group) for group in groups if group)
    again = run_all(tasks)
    patches += (patch for reading in again for patch in reading.patches)
    files = {kernel: own for reading in readings for kernel, own in reading.files.items()}
    return Reading(
        sorted(_without_stale_candidates(patches, files), key=lambda patch: patch.order),
        {kernel: code for kernel, code in runs.items() if kernel not in helpers},
        files,
        frozenset(),
        list({item: None for reading in (*readings, *again) for item in reading.skipped}),
    )


def _without_stale_candidates(patches: Sequence[Patch], files: Mapping[KernelId, frozenset[Path]]) -> list[Patch]:
    """Races are patched first, which moves the text of their files."""

    def paths(patch: Patch) -> set[Path]:
        return {path for kernel in patch.kernels for path in files.get(kernel, ())}

    moved = {path for patch in patches if patch.rule == release_atomics.RULE.name for path in paths(patch)}
    return [patch if moved.isdisjoint(paths(patch)) else replace(patch, candidates=()) for patch in patches]


def shared_helpers(reading: Reading) -> frozenset[KernelId]:
    callers = Counter(function for code in reading.runs.values() for function in code)
    return frozenset(function for function, count in callers.items() if count > 1 and isinstance(function, KernelId))


def _read_files(project: Project, request: Request, find: _Find, paths: Sequence[Path]) -> Reading:
    def read(some: Sequence[Path]) -> Reading:
        kernels = triton.kernels_in(project, [p for p in some if not is_cpp(p)], request.paths.difference(some))
        return _read(project, request, find, kernels, project.cuda.kernels_in(filter(is_cpp, some)))

    return _without_failures(project, paths, read)


def _read_kernels(project: Project, request: Request, find: _Find, names: Sequence[KernelId]) -> Reading:
    def read(some: Sequence[KernelId]) -> Reading:
        kernels = (triton.kernel_named(project, name) for name in some if not is_cpp(name.path))
        native = (project.cuda.named(name) for name in some if is_cpp(name.path))
        return _read(project, request, find, [*filter(None, kernels)], [*filter(None, native)])

    return _without_failures(project, names, read)


def _without_failures(
    project: Project, pieces: Sequence[_Piece], read: Callable[[Sequence[_Piece]], Reading]
) -> Reading:
    """The files or kernels that raise an error are listed, and the others are read without them."""

    def attempt(some: Sequence[_Piece]) -> Reading | None:
        try:
            return read(some)
        except Exception as error:
            for piece in some:
                if isinstance(piece, Path):
                    project.skipped[piece] = Skipped.after(error, piece)
                else:
                    project.skipped[piece] = Skipped.after(error, piece.path, kernel=piece.name)
            return None

    with suppress(Exception):
        return read(pieces)
    sound = [piece for piece in pieces if attempt([piece])]
    return attempt(sound) or Reading([], {}, {}, frozenset(), project.unread)


def _read(
    project: Project,
    request: Request,
    find: _Find,
    kernels: Sequence[triton.Kernel],
    native: Sequence[cuda.Kernel],
) -> Reading:
    patches = find(project, kernels, native, request)
    runs: dict[KernelId, frozenset[object]] = {
        k.function.id: frozenset(f.id for f in k.flow.functions) for k in kernels
    }
    runs |= {kernel.id: project.cuda.code_of(kernel) for kernel in native}
    launchers = {k.function.id: {launch.site.module.path for launch in k.launches if launch.site} for k in kernels}
    unlaunched = {name for name, paths in launchers.items() if not paths}
    unlaunched |= {kernel.id for kernel in native if not kernel.function.is_kernel}
    launchers |= {kernel.id: {launch.shown.file.path for launch in kernel.launches} for kernel in native}
    files = {k: frozenset(launchers[k] | {f.path for f in runs[k] if isinstance(f, KernelId)}) for k in runs}
    return Reading(patches, runs, files, frozenset(unlaunched), project.unread)


def _helpers(readings: Sequence[Reading]) -> set[KernelId]:
    """What one part took for a kernel, and another calls."""
    calls = [{code for kernel, runs in reading.runs.items() for code in runs if code != kernel} for reading in readings]
    callers = Counter(code for own in calls for code in own)
    return {
        k for reading, own in zip(readings, calls, strict=True) for k in reading.unlaunched if callers[k] > (k in own)
    }


def _tangles(
    readings: Sequence[Reading], found: Sequence[Sequence[Patch]], helpers: set[KernelId]
) -> list[set[KernelId]]:
    """Sets of kernels that span parts, and whose patches depend on each other. `found` has one rule's, by part."""
    involved: dict[object, set[tuple[int, KernelId]]] = {}
    ties: list[set[tuple[int, KernelId]]] = []
    for index, patches in enumerate(found):
        for patch in patches:
            ties.append({(index, kernel) for kernel in (*patch.kernels, *patch.context)})
            for code in (*patch.changes, *(finding.place for finding in patch.findings)):
                involved.setdefault(code, set()).update(ties[-1])
    for index, reading in enumerate(readings):
        for kernel, runs in reading.runs.items():
            for code in runs & involved.keys():
                involved[code].add((index, kernel))
    joined = grouped([*ties, *involved.values()], lambda tie: (kernel for _, kernel in tie))
    tangles = [({i for tie in group for i, _ in tie}, {k for tie in group for _, k in tie}) for group in joined]
    return [kernels for parts, kernels in tangles if len(parts) > 1 or not helpers.isdisjoint(kernels)]
