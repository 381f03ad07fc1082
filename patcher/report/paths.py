"""How output names a file."""

import os
from pathlib import Path


def shown(path: Path, start: Path | None = None) -> str:
    """Relative to `start` or the working directory, with forward slashes."""
    return Path(os.path.relpath(path, start)).as_posix()
