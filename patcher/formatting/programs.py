"""Running a formatter on copies of text, where no code of the repository can come into it."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from codemods.source import Source
from patcher.discovery import repository_root
from patcher.formatting.setups import Setup
from patcher.processes import cores

_SECONDS = 120
# PYTHONPATH could lead into the repository, and a forge's token is none of a formatter's business.
_VARIABLES = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYENV_VERSION", "TMPDIR")


@dataclass(frozen=True)
class Formatter:
    setup: Setup
    complain: Callable[[str], None]

    def python(self, sources: Sequence[Source]) -> dict[Path, str]:
        """One process for all. The copies lie as the files do, so that the project's exclusions hold for them."""
        setup = self.setup
        with tempfile.TemporaryDirectory(prefix="kpatch-") as name:
            scratch = Path(name).resolve()
            # black takes the folder with .git for the one where patterns start; ruff takes the working directory.
            (mirror := scratch / "project").joinpath(".git").mkdir(parents=True)
            if setup.program == "ruff":
                options = ["format", "--no-cache", f"--config={setup.config}" if setup.config else "--isolated"]
            else:
                (scratch / "empty.toml").touch()
                options = ["--fast", "--quiet", f"--config={setup.config or scratch / 'empty.toml'}"]
            copies = {}
            for source in sources:
                copy = mirror / source.path.relative_to(setup.folder)
                # black obeys a coding line, and ruff reads only UTF-8.
                copies[source.path] = copy, source.encoding if setup.program == "black" else "utf-8"
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(source.text, copies[source.path][1])
            # black's workers may import from the working directory, so the copies must not be in it.
            self._run([*options, *setup.options, str(mirror)], mirror if setup.program == "ruff" else scratch)
            return {path: copy.read_text(encoding, "replace") for path, (copy, encoding) in copies.items()}

    def cpp(self, sources: Sequence[Source], touched: Mapping[Path, Set[int]]) -> dict[Path, str]:
        """One process for each, since clang-format takes lines only for a single file."""

        def run(source: Source) -> str:
            lines = touched[source.path]
            starts, ends = (sorted(line + 1 for line in lines if line + step not in lines) for step in (-1, 1))
            ranges = [f"--lines={start}:{end}" for start, end in zip(starts, ends, strict=True)]
            options = [f"--assume-filename={source.path}", "--sort-includes=false", *self.setup.options, *ranges]
            return self._run(options, Path(name), source.encode()).decode("utf-8", "surrogateescape") or source.text

        with tempfile.TemporaryDirectory(prefix="kpatch-") as name, ThreadPoolExecutor(cores()) as threads:
            return dict(zip((source.path for source in sources), threads.map(run, sources), strict=True))

    def _run(self, options: Sequence[str], folder: Path, text: bytes = b"") -> bytes:
        name, search = self.setup.program, self._search_path()
        program = shutil.which(name, path=search)
        if program is None or not self._trusted(Path(program).resolve().parent):
            self.complain(f"{name} is set up, but is not installed outside the repository")
            return b""
        env = {key: os.environ[key] for key in _VARIABLES if key in os.environ}
        env |= {"PATH": search, "BLACK_CACHE_DIR": str(folder / "cache")}
        try:
            done = subprocess.run(
                [program, *options], input=text, cwd=folder, env=env, capture_output=True, timeout=_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            self.complain(f"{name} took more than {_SECONDS} s")
            return b""
        except OSError as error:
            self.complain(f"{name} does not start ({error.strerror})")
            return b""
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[:300]
            self.complain(f"{name} failed ({said or f'status {done.returncode}'})")
            return b""
        return done.stdout

    def _search_path(self) -> str:
        folders = map(Path, (*os.get_exec_path(), sysconfig.get_path("scripts")))
        return os.pathsep.join(str(f) for f in folders if f.is_absolute() and self._trusted(f.resolve()))

    def _trusted(self, folder: Path) -> bool:
        """The environment that kpatch itself runs from is trusted already, even as a .venv in the repository."""
        roots = (repository_root(self.setup.folder) or self.setup.folder, repository_root(Path.cwd()))
        own = folder == Path(sysconfig.get_path("scripts")).resolve()
        return own or not any(root and folder.is_relative_to(root) for root in roots)
