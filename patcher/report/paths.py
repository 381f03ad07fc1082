"""How output names a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_copies: dict[Path, Path] = {}


def shown(path: Path, start: Path | None = None) -> str:
    """Relative to `start` or the working directory, with forward slashes."""
    for checkout, copy in _copies.items():
        if path.is_relative_to(checkout) and not path.is_relative_to(copy):
            path = copy / path.relative_to(checkout)
    return Path(os.path.relpath(path, start)).as_posix()


@contextmanager
def shown_within(copy: Path, checkout: Path) -> Iterator[None]:
    """While kpatch works in a copy, a script still runs in the checkout. Its files get the names of their copies."""
    _copies[checkout] = copy
    try:
        yield
    finally:
        del _copies[checkout]
