"""The folder at which a forge expects paths to start."""

import os
from collections.abc import Sequence
from pathlib import Path

from patcher.discovery import repository_root


def checkout_of(paths: Sequence[Path]) -> Path:
    """The working directory's repository comes first, so that a file in a submodule keeps the submodule's folder."""
    common, here = Path(os.path.commonpath([path.resolve() for path in paths])), Path.cwd()
    roots = (repository_root(here), repository_root(common), here, common.parent if common.is_file() else common)
    return next(root for root in roots if root and common.is_relative_to(root))
