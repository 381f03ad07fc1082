"""Compiling a CUDA or HIP file, host code included, with some of the project's files replaced."""

import codecs
import contextlib
import functools
import itertools
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from patcher.errors import KpatchError
from patcher.processes import cores
from patcher.report.paths import shown
from patcher.settings import nearest
from patcher.verify.cuda.flags import ProjectFlags, default_standard
from patcher.verify.cuda.overlay import Shadow, is_escaped, needs_copy, shadowed

_SECONDS = 600
_STRING = r'"((?:[^"\\\n]|\\.)*)"'
_FILE = re.compile(rf"^(\s*\.file\s+(\d+)\s+)(?:{_STRING} )?{_STRING}.*", re.MULTILINE)
_ENTERED = re.compile(rf"\n# 1 {_STRING}")
_ERROR = re.compile(r"^(.+?)(?:\((\d+)\)|:(\d+)(?::\d+)?): (?:fatal |catastrophic )?error[^:\n]*: (.*)", re.MULTILINE)
_PTX_ERROR = re.compile(r"^ptxas .*, line (\d+); (?:error|fatal) *: (.*)", re.MULTILINE)
_NO_HEADER = re.compile(r"(?:fatal error: |^)(?:([^:]+): No such file or directory|'(.+)' file not found)")
_Replaced = frozenset[tuple[Path, bytes]]


@dataclass(frozen=True)
class Unit:
    """A file to compile."""

    path: Path
    root: Path
    headers: tuple[Path, ...]
    """The project's files that it includes, directly or not."""
    include_dirs: tuple[Path, ...]
    """The project's folders that its includes were found under."""
    hip: bool
    text: str | None = None
    """Set for a made-up file, which is to stand at `path`."""
    stand_ins: tuple[tuple[str, str], ...] = ()
    """Headers that are not installed, each with the text that takes its place."""


@dataclass(frozen=True)
class Built:
    ptx: str
    """For HIP, the device's assembly."""
    cubin: bytes
    """Empty for HIP."""


class BuildError(Exception):
    """One line. `missing` says that the code is not to blame: a header, the compiler, time or memory was lacking."""

    def __init__(self, message: str, missing: bool = False, header: str | None = None) -> None:
        super().__init__(message)
        self.missing, self.header = missing, header


class Builder:
    """`build` may be called from any number of threads. Closing stops the compilers, and wakes those who wait."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(cores())
        self._lock = threading.Lock()
        self._builds: dict[tuple[Unit, _Replaced, str], Future[tuple[Built, set[Path]]]] = {}
        self._running: set[subprocess.Popen[str]] = set()
        self._closed = False
        self._flags = functools.cache(ProjectFlags)

    def __enter__(self) -> "Builder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._running:
                _kill(process)
        self._threads.shutdown(cancel_futures=True)

    def compiler(self, hip: bool) -> str | None:
        program = _find_compiler(hip)
        return program and f"{Path(program).name} {_version(program)}".strip()

    def start(self, unit: Unit, overlay: Mapping[Path, bytes], arch: str) -> None:
        """Begin a build that may be asked for soon."""
        self._submit(unit, {path: overlay[path] for path in overlay.keys() & {unit.path, *unit.headers}}, arch)

    def _submit(self, unit: Unit, replaced: Mapping[Path, bytes], arch: str) -> Future[tuple[Built, set[Path]]]:
        key = (unit, frozenset(replaced.items()), arch)
        with self._lock:
            self._check_open()
            if key not in self._builds:
                self._builds[key] = self._threads.submit(self._compile, *key)
            return self._builds[key]

    def build(self, unit: Unit, overlay: Mapping[Path, bytes], arch: str) -> Built:
        seen = overlay.keys() & {unit.path, *unit.headers}
        while True:
            try:
                built, read = self._submit(unit, {path: overlay[path] for path in seen}, arch).result()
            except CancelledError:
                raise KpatchError("interrupted") from None
            # Flags and macros can bring in headers that the unit does not list.
            if overlay.keys() & read <= seen:
                return built
            seen |= overlay.keys() & read

    def _check_open(self) -> None:
        if self._closed:
            raise KpatchError("interrupted")

    def _compile(self, unit: Unit, replaced: _Replaced, arch: str) -> tuple[Built, set[Path]]:
        """The result, and the files that were read for it."""
        program = _find_compiler(unit.hip)
        if program is None:
            name, kit, home = ("hipcc", "ROCm", "ROCM_PATH") if unit.hip else ("nvcc", "the CUDA toolkit", "CUDA_HOME")
            raise BuildError(f"{name} is not on PATH: install {kit}, or set {home}", missing=True)
        path, root = unit.path.resolve(), unit.root.resolve()
        made_up = {} if unit.text is None else {path: unit.text.encode(errors="surrogateescape")}
        files = made_up | {file.resolve(): data for file, data in replaced}
        sources = (file.read_bytes() for file in (path, *unit.headers) if file.is_file())
        standard = default_standard(itertools.chain(made_up.values(), sources))
        project = self._flags(root, nearest([path.parent]).folder)
        flags = project.of(path, [folder.resolve() for folder in unit.include_dirs], unit.hip, standard)
        named = [flag.value for flag in flags if isinstance(flag.value, Path)]
        copies = {item: item.read_bytes() for item in (path, *named) if item.is_file() and needs_copy(item)}
        named = [item for item in named if item.is_relative_to(root) or is_escaped(item)]
        folders = [file.resolve().parent for file in (path, *unit.headers)]
        folders += [item if item.is_dir() else item.parent for item in named if item.exists()]
        options = _hipcc_options(unit, arch) if unit.hip else _nvcc_options(program, arch)
        command = [program, "-c", "-O3", "-w", *options, *(word for flag in flags for word in flag.words())]
        with tempfile.TemporaryDirectory(prefix="kpatch-", ignore_cleanup_errors=True) as name:
            shadow = Shadow(Path(name), copies | files, folders)
            for header, text in unit.stand_ins:
                (shadow.folder / header).write_text(text)
            searched = ["-isystem", "."] if unit.stand_ins else []
            status, output = self._run([*command, *searched, shadowed(path), "-o", "unit.o"], shadow.folder, path)
            if status:
                raise _failure(status, output, shadow, path)
            read = {_unescape(name) for name in _ENTERED.findall(_kept(shadow, "*.cui", "*.cpp?.ii"))}
            if bypassed := files.keys() & map(shadow.opened, read):
                reason = "is included by an absolute path or through a link, so a patched copy cannot stand in for it"
                raise BuildError(f"{shown(min(bypassed))} {reason}", missing=True)
            code = _with_real_paths(_kept(shadow, "*.ptx", "*-amdgcn-*.s"), shadow)
            cubin = b"".join(file.read_bytes() for file in shadow.folder.glob("*.cubin"))
            return Built(code, cubin), set(map(shadow.real, read))

    def _run(self, command: Sequence[str], folder: Path, path: Path) -> tuple[int, str]:
        with self._lock:
            self._check_open()
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="surrogateescape",
                start_new_session=True,
            )
            self._running.add(process)
        try:
            output, _ = process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            _kill(process)
            process.communicate()
            raise BuildError(f"{shown(path)}: compiling was stopped after {_SECONDS:g} s", missing=True) from None
        finally:
            with self._lock:
                self._running.remove(process)
        self._check_open()
        return process.returncode, output


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _find_compiler(hip: bool) -> str | None:
    homes = filter(None, map(os.environ.get, ["ROCM_PATH"] if hip else ["CUDA_HOME", "CUDA_PATH"]))
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes)]
    program = shutil.which("hipcc" if hip else "nvcc", path=os.pathsep.join(folders))
    return program and os.path.abspath(program)


@functools.cache
def _ask(program: str, option: str) -> str:
    return subprocess.run([program, option], capture_output=True, errors="replace").stdout


def _version(program: str) -> str:
    found = re.search(r"(?:release|HIP version:) (\d+\.\d+)", _ask(program, "--version"))
    return found[1] if found else ""


def _nvcc_options(program: str, arch: str) -> list[str]:
    target = arch.removeprefix("sm_")
    # The "a" targets, new in CUDA 12, run on the same GPUs and add instructions such as wgmma.
    if target.isdigit() and int(target) >= 90 and not _version(program).startswith("11."):
        target += "a"
    # Otherwise names in an anonymous namespace can hold the process id.
    seed = ["-frandom-seed=1"] if "-frandom-seed" in _ask(program, "--help") else []
    return ["-x", "cu", "--keep", "-lineinfo", *seed, f"-gencode=arch=compute_{target},code=sm_{target}"]


def _hipcc_options(unit: Unit, arch: str) -> list[str]:
    # Unlike nvcc, hipcc does not include its runtime's header, and a header may leave that to its includer.
    alone = unit.text is None and unit.path.suffix in (".hip", ".cu", ".cpp", ".cc", ".cxx")
    runtime = [] if alone else ["-include", "hip/hip_runtime.h"]
    lines = ["-gdwarf-4", "-gline-tables-only", "-fdebug-compilation-dir=."]
    return ["-x", "hip", "--save-temps", *lines, f"--offload-arch={arch}", *runtime]


def _kept(shadow: Shadow, *patterns: str) -> str:
    return "".join(os.fsdecode(file.read_bytes()) for pattern in patterns for file in shadow.folder.glob(pattern))


def _unescape(string: str) -> str:
    return os.fsdecode(codecs.decode(os.fsencode(string), "unicode_escape").encode("latin-1"))


def _source(directive: re.Match[str], shadow: Shadow) -> Path:
    return shadow.real(os.path.join(_unescape(directive[3] or ""), _unescape(directive[4])))


def _with_real_paths(code: str, shadow: Shadow) -> str:
    return _FILE.sub(lambda directive: f'{directive[1]}"{_source(directive, shadow)}"', code)


def _failure(status: int, output: str, shadow: Shadow, path: Path) -> BuildError:
    lines = output.strip().splitlines() or [f"the compiler ended with status {status}"]
    place, message = shown(path), next((line for line in lines if re.search(r"\b(?:error|fatal)\b", line)), lines[-1])
    if found := _ERROR.search(output):
        place, message = f"{shown(shadow.real(found[1]))}:{found[2] or found[3]}", found[4]
    elif found := _PTX_ERROR.search(output):
        place, message = _place_of_ptx_line(int(found[1]), shadow) or place, found[2]
    elif "host compiler properties" in output:
        return BuildError("nvcc cannot run a host compiler: install g++", missing=True)
    elif status in (-signal.SIGKILL, 128 + signal.SIGKILL) or re.search(r"\bKilled\b|signal 9\b", output):
        return BuildError(f"{place}: the compiler was killed, as happens when memory runs out", missing=True)
    if header := _NO_HEADER.search(message):
        name = header[1] or header[2]
        library = re.match(r"cu(?:blas|sparse|solver|rand|fft|dnn)|nccl", name)
        advice = f"install {library[0]}, " if library else ""
        advice += "set include-dirs in kpatch.toml or [tool.kpatch], or provide a compile_commands.json"
        return BuildError(f"{place}: cannot find {name}; {advice}", missing=True, header=name)
    message = message.replace(f"{shadow.folder}/", "").replace(shadowed(Path("/")), "/")
    return BuildError(f"{place}: {' '.join(message.split())[:300]}")


def _place_of_ptx_line(line: int, shadow: Shadow) -> str | None:
    ptx = _kept(shadow, "*.ptx")
    files = {directive[2]: _source(directive, shadow) for directive in _FILE.finditer(ptx)}
    places = re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(ptx.split("\n")[:line]))
    return f"{shown(files[places[-1][0]])}:{places[-1][1]}" if places else None
