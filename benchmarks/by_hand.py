"""A copy of a tree with the usual fix by hand: a cast on every `program_id`.

python -m benchmarks.by_hand ORIGINAL COPY

Give COPY to `benchmarks.large_calls` and `benchmarks.usual_calls`, to set that fix beside kpatch's.
"""

import argparse
import re
import shutil
from pathlib import Path

_UNCAST = re.compile(rb"\btl\.program_id\((?:axis=)?\d\)(?!\.to\()")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path)
    parser.add_argument("copy", type=Path)
    arguments = parser.parse_args()
    shutil.copytree(arguments.original, arguments.copy)
    for path in arguments.copy.rglob("*.py"):
        path.write_bytes(_UNCAST.sub(rb"\g<0>.to(tl.int64)", path.read_bytes()))


if __name__ == "__main__":
    main()
