"""Replacing several files as one step, which the next run finishes or undoes if this one is killed.

The journal reaches the disk first, then a new and an old copy beside each file, and only then is a file replaced.
docs/files.md gives the format.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from codemods.findings import Skipped
from patcher.discovery import is_source, source_files
from patcher.errors import KpatchError
from patcher.report.paths import shown

NAME = ".kpatch-journal"
VERSION = 1


@dataclass(frozen=True)
class _Entry:
    path: Path
    before: str
    after: str
    old: Path
    new: Path

    @property
    def is_patched(self) -> bool:
        return _digest_of(self.path) == self.after

    @property
    def was_replaced(self) -> bool:
        """Holds after an edit too: the old copy is made after the new one, and removed before it."""
        return self.old.exists() and not self.new.exists()

    @property
    def can_finish(self) -> bool:
        if _digest_of(self.path) == self.before:
            return _digest_of(self.new) == self.after
        return self.is_patched or (self.path.exists() and not self.new.exists())

    @property
    def can_undo(self) -> bool:
        if self.is_patched:
            return _digest_of(self.old) == self.before
        return _digest_of(self.path) == self.before or not self.was_replaced


def replace_all(files: Mapping[Path, bytes]) -> None:
    """Replace all of the files, or else none."""
    if not files:
        return
    path = journal = Path(os.path.commonpath([path.parent for path in files])) / NAME
    originals = {path: path.read_bytes() for path in files}
    listed = [
        {"path": path.relative_to(journal.parent).as_posix(), "before": _digest(originals[path]), "after": _digest(new)}
        for path, new in files.items()
    ]
    line = json.dumps({"version": VERSION, "id": os.urandom(8).hex(), "files": listed}).encode() + b"\n"
    entries = _entries(journal, line)
    try:
        with journal.open("xb") as file:
            try:
                _lock(file)
                _write(file, line)
                _sync([journal])
                for entry in entries:
                    path = entry.path
                    _stage(entry.new, files[path], path)
                    _stage(entry.old, originals[path], path)
                _sync(files)
                if changed := _names(entry for entry in entries if _digest_of(entry.path) != entry.before):
                    raise KpatchError(f"{changed} changed while kpatch ran; run it again")
                for entry in entries:
                    path = entry.path
                    entry.new.replace(path)
            except (OSError, KpatchError):
                _undo(entries)
                _clear(journal, entries)
                raise
            _clear(journal, entries)
    except FileExistsError:
        raise KpatchError(f"{shown(journal)} shows another run writing here; run kpatch apply again") from None
    except OSError as error:
        raise KpatchError(f"cannot write {shown(path)}: {error.strerror}") from error


def interruptions(files: Iterable[Path]) -> list[Skipped]:
    """A remark for each interrupted run in the folders of `files`, or above them. Writes nothing."""
    reason = "a run was interrupted while it wrote patches; `kpatch apply` finishes or undoes them"
    return [Skipped(journal, 1, reason, unread=False) for journal in _journals(files)]


def recover(paths: Sequence[Path]) -> list[str]:
    """Finish or undo what interrupted runs left in and above `paths`, and say which in a sentence for each."""
    files = (file for path in paths if path.exists() for file in source_files(path.resolve()))
    return [remark for journal in _journals(files) if (remark := _recover(journal))]


def _journals(files: Iterable[Path]) -> list[Path]:
    folders = {above for folder in {file.parent for file in files} for above in (folder, *folder.parents)}
    found = (folder / NAME for folder in folders if os.path.isfile(folder / NAME))
    # Anybody can put a file in a folder such as /tmp.
    return sorted(
        j for j in found if not j.is_symlink() and j.stat().st_uid in (0, os.getuid(), j.parent.stat().st_uid)
    )


def _recover(journal: Path) -> str | None:
    with journal.open("rb") as file:
        _lock(file)
        if not os.fstat(file.fileno()).st_nlink:
            return None  # Its run was alive, and has now ended.
        line = file.read()
        # A journal that was cut short comes from a run that had written nothing else.
        entries = _entries(journal, line) if line.endswith(b"\n") else []
        begun = [entry for entry in entries if entry.is_patched or entry.was_replaced]
        if begun and all(entry.can_finish for entry in entries):
            for entry in entries:
                if _digest_of(entry.path) == entry.before:
                    entry.new.replace(entry.path)
            remark = f"Finished the patches of an interrupted run, in {_names(entries)}."
        elif all(entry.can_undo for entry in entries):
            restored = _names(_undo(entries))
            remark = f"Undid an interrupted run in {restored}." if restored else "Cleaned up after an interrupted run."
        else:
            _clear(journal, entries)
            raise KpatchError(
                f"an interrupted run patched {_names(begun)} but not {_names(e for e in entries if e not in begun)}; "
                "they have changed since, so all are left as they are: check that they agree, then run it again"
            )
        _clear(journal, entries)
        return remark


def _entries(journal: Path, line: bytes) -> list[_Entry]:
    """A journal may have come with a clone, so it can name nothing but source files below its own folder."""
    try:
        record = json.loads(line)
        if record["version"] != VERSION:
            raise KpatchError(f"{shown(journal)} is from another release of kpatch; run apply with that, or delete it")
        if not re.fullmatch("[0-9a-f]{16}", record["id"]):
            raise ValueError("its id is not 16 hexadecimal digits")
        entries = []
        for index, item in enumerate(record["files"]):
            path = journal.parent / item["path"]
            if not (path.is_relative_to(journal.parent) and os.path.realpath(path) == str(path) and is_source(path)):
                raise ValueError(f"{item['path']} is not a source file below its folder")
            old, new = (path.with_name(f".kpatch-{record['id']}-{index}.{kind}") for kind in ("old", "new"))
            entries.append(_Entry(path, str(item["before"]), str(item["after"]), old, new))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise KpatchError(f"{shown(journal)} is not a journal that kpatch wrote ({error}); delete it") from None
    return entries


def _undo(entries: Sequence[_Entry]) -> list[_Entry]:
    patched = [entry for entry in entries if entry.is_patched and _digest_of(entry.old) == entry.before]
    for entry in patched:
        entry.old.replace(entry.path)
    return patched


def _clear(journal: Path, entries: Sequence[_Entry]) -> None:
    """Each step is on disk before the next removes what would be needed to repeat it."""
    for copies in ([entry.old for entry in entries], [entry.new for entry in entries], [journal]):
        _sync(entry.path for entry in entries)
        for copy in copies:
            copy.unlink(missing_ok=True)


def _stage(copy: Path, data: bytes, original: Path) -> None:
    with open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        status = original.stat()
        with suppress(PermissionError):
            os.chown(copy, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        shutil.copymode(original, copy)
        _write(file, data)


def _write(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _sync(files: Iterable[Path]) -> None:
    """Put the names in these files' folders on disk, where the file system can."""
    for folder in {file.parent for file in files}:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _lock(file: BinaryIO) -> None:
    """Wait for a run that is still writing. Some network file systems have no locks."""
    import fcntl

    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digest_of(path: Path) -> str | None:
    return _digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else None


def _names(entries: Iterable[_Entry]) -> str:
    return ", ".join(shown(entry.path) for entry in entries)
