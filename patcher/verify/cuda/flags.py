"""The flags that a file is compiled with: from compile_commands.json, the settings and the installed packages."""

import json
import os
import re
import shlex
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from patcher.errors import KpatchError
from patcher.report.paths import shown
from patcher.settings import load
from patcher.verify.cuda.overlay import shadowed

_SPELLINGS = {
    "-I": "-I --include-path -iquote",
    "-isystem": "-isystem --system-include -idirafter",
    "-include": "-include --pre-include",
    "-D": "-D --define-macro",
    "-U": "-U --undefine-macro",
    "-std=": "-std --std",
    "-rdc=": "-rdc --relocatable-device-code",
    "-fmad=": "-fmad --fmad",
    "-ftz=": "-ftz --ftz",
    "-prec-div=": "-prec-div --prec-div",
    "-prec-sqrt=": "-prec-sqrt --prec-sqrt",
    "-maxrregcount=": "-maxrregcount --maxrregcount",
    "-Xcompiler=": "-Xcompiler --compiler-options",
    "-Xptxas=": "-Xptxas --ptxas-options",
    "-optf=": "-optf --options-file",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_JOINED = re.compile(r"(-[IDU]|-isystem(?!=)|-iquote|-idirafter)(.+)", re.DOTALL)
_FOR_ANOTHER_TOOL = re.compile(r"-X[\w-]+|--\w+-options|-mllvm")
_INCLUDES_TORCH = re.compile(rb'#\s*include\s*[<"](?:torch|ATen|c10)/')
_COMMON = r"-[IDU].+|-isystem.+|-include.+|-std=\S+"
_HOST = r"-m(?:arch=[\w.+-]+|avx\w*|s?sse[\d.]*|fma|f16c)|-f(?:permissive|(?:un)?signed-char|no-strict-aliasing|wrapv)"
_FOR_NVCC = re.compile(
    rf"{_COMMON}|--?(?:expt-[\w-]+|extended-lambda|use_fast_math|extra-device-vectorization|restrict)"
    r"|-(?:rdc|fmad|ftz|prec-div|prec-sqrt|maxrregcount)=\w+|--?static-global-template-stub=\w+"
)
_FOR_HIPCC = re.compile(
    rf"{_COMMON}|{_HOST}|-f(?:no-)?(?:fast-math|finite-math-only|gpu-flush-denormals-to-zero)|-ffp-contract=[\w-]+"
    r"|-m(?:no-)?(?:unsafe-fp-atomics|wavefrontsize64|cumode)|--gpu-max-threads-per-block=\d+"
)


@dataclass(frozen=True)
class Flag:
    name: str
    value: str | Path = ""

    def words(self) -> list[str]:
        """For a compiler that runs in a shadow's folder."""
        value = shadowed(self.value) if isinstance(self.value, Path) else self.value
        return [self.name, value] if self.name in ("-isystem", "-include") else [self.name + value]


@dataclass(frozen=True)
class _Entry:
    file: Path
    folder: Path
    command: str

    @property
    def hip(self) -> bool | None:
        """None for a host compiler's entry."""
        if self.file.suffix == ".hip" or re.search(r"\bhipcc\s|\s-x ?hip\b|-arch=gfx", self.command):
            return True
        return False if self.file.suffix == ".cu" or re.search(r"\bnvcc\s|\s-x ?cu", self.command) else None


class ProjectFlags:
    def __init__(self, root: Path, home: Path | None = None) -> None:
        """`home` is the folder of the settings, if that is not the root."""
        settings = load(home or root)
        self._own = [Flag("-I", path) for path in settings.include_dirs]
        self._own += _parse(settings.compiler_flags, home or root)
        files = [*root.glob("compile_commands.json"), *sorted(root.glob("build*/compile_commands.json"))]
        if chosen := settings.compile_commands:
            files = [chosen / "compile_commands.json" if chosen.is_dir() else chosen]
        self._entries = [entry for file in files for entry in _read_entries(file)]

    def of(self, path: Path, include_dirs: Sequence[Path], hip: bool, standard: str = "c++17") -> list[Flag]:
        entry = self._nearest(path, hip)
        flags = [*(_shaping(_parse(_split(entry.command), entry.folder), hip) if entry else ()), *self._own]
        if not hip and not (entry and entry.hip is False):
            flags += [Flag("--expt-relaxed-constexpr"), Flag("--extended-lambda")]
        # nvcc has no GNU dialects, and objects to an option that is given two values.
        single = {"-std=": Flag("-std=", standard)} | {flag.name: flag for flag in flags if _is_single(flag)}
        if not hip:
            single["-std="] = Flag("-std=", str(single["-std="].value).replace("gnu", "c"))
        found = [Flag("-I", folder) for folder in include_dirs]
        return [*single.values(), *(flag for flag in flags if not _is_single(flag)), *found, *_installed(hip)]

    def _nearest(self, path: Path, hip: bool) -> _Entry | None:
        def closeness(entry: _Entry) -> tuple[int, bool, int]:
            shared = Path(os.path.commonpath([entry.file, path]))
            return len(shared.parts), entry.file.stem == path.stem, -len(entry.file.parts)

        usable = (entry for entry in self._entries if entry.hip is hip or (entry.file == path and entry.hip is None))
        return max(usable, key=closeness, default=None)


def default_standard(sources: Iterable[bytes]) -> str:
    """C++17, unless they include a torch whose headers refuse it."""
    headers = (torch / "include/ATen/ATen.h" for torch in _package_folders("torch"))
    strict = any(header.is_file() and b"#error C++20" in header.read_bytes() for header in headers)
    return "c++20" if strict and any(map(_INCLUDES_TORCH.search, sources)) else "c++17"


def _is_single(flag: Flag) -> bool:
    return flag.name.endswith("=") and not flag.name.startswith("-X")


def _read_entries(file: Path) -> Iterator[_Entry]:
    try:
        for item in json.loads(file.read_text("utf-8-sig", "surrogateescape")):
            folder = file.parent / item["directory"]
            command = shlex.join(item["arguments"]) if "arguments" in item else str(item["command"])
            yield _Entry((folder / item["file"]).resolve(), folder, command)
    except OSError as error:
        raise KpatchError(f"{shown(file)}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise KpatchError(f"{shown(file)}: not a list of compile commands ({error})") from None


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise KpatchError(f"cannot read the compile command {command[:100]!r}: {error}") from None


def _parse(arguments: Iterable[str], folder: Path, reading: tuple[Path, ...] = ()) -> Iterator[Flag]:
    """One spelling for each option, with absolute paths, and option files read in."""
    words = iter(arguments)
    for word in words:
        spelling, equals, value = word.partition("=")
        if word.startswith("@"):
            name, value = "-optf=", word[1:]
        elif spelling in _NAMES:
            name, value = _NAMES[spelling], value if equals else next(words, "")
        elif joined := _JOINED.fullmatch(word):
            name, value = _NAMES[joined[1]], joined[2]
        elif _FOR_ANOTHER_TOOL.fullmatch(word):
            yield from (Flag(word), Flag("", next(words, "")))
            continue
        else:
            name, value = ("-rdc=", "true") if word in ("-dc", "--device-c") else (word, "")
        if name == "-optf=":
            for file in ((folder / part).resolve() for part in value.split(",")):
                if file.is_file() and file not in reading:
                    yield from _parse(_split(file.read_text(errors="surrogateescape")), folder, (*reading, file))
        elif name in ("-I", "-isystem"):
            # nvcc takes a list.
            parts = [value] if os.path.isdir(folder / value) else value.split(",")
            yield from (Flag(name, (folder / part).resolve()) for part in parts)
        elif name == "-include" and (folder / value).is_file():
            yield Flag(name, (folder / value).resolve())
        else:
            yield Flag(name, value)


def _shaping(flags: Iterable[Flag], hip: bool) -> Iterator[Flag]:
    """Only the flags known to shape the code. Others can run programs or write files."""
    for flag in flags:
        text = f"{flag.name}{flag.value}"
        if flag.name == "-Xcompiler=":
            yield from _shaping(_parse(re.split(r"[,\s]+", str(flag.value)), Path()), hip)
        elif not hip and re.fullmatch(_HOST, text):
            yield Flag("-Xcompiler=", text)
        # nvcc hands its arguments to a shell.
        elif flag.name and (_FOR_HIPCC if hip else _FOR_NVCC).fullmatch(text) and not re.search(r"`|\$\(", text):
            yield flag


def _installed(hip: bool) -> Iterator[Flag]:
    """What a torch extension's build would add."""
    yield Flag("-isystem", Path(sysconfig.get_path("include")).resolve())
    for torch in _package_folders("torch"):
        yield Flag("-isystem", torch / "include")
        yield Flag("-isystem", torch / "include/torch/csrc/api/include")
        # A CPU build has the CUDA headers, but for this generated one.
        if not (torch / "include/c10/cuda/impl/cuda_cmake_macros.h").exists():
            yield Flag("-D", "C10_CUDA_NO_CMAKE_CONFIGURE_FILE")
    for nvidia in () if hip else _package_folders("nvidia"):
        # Searched last, since a wheel may be of another release than the toolkit.
        for folder in sorted(nvidia.glob("*/include")):
            yield Flag("-Xcompiler=-idirafter", folder)


def _package_folders(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(folder).resolve() for folder in spec.submodule_search_locations or ()] if spec else []
