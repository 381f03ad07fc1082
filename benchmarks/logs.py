"""Peak memory and speed of `kpatch diagnose --log`, on a small log and on one of 1 GB.

python -m benchmarks.logs
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MB = 10**6
STAMP = "2026-03-01T10:20:30.1234567Z "
STEP = f"{STAMP}[rank1]: \x1b[32mstep 4096\x1b[0m loss 2.3471 grad_norm 0.8812 lr 0.000294 tokens per second 181204\n"
TEST = f"{STAMP}tests/ops/test_norm.py::test_rows[4096-float16] PASSED [ 41%]\n"
DIAGNOSE = """
import sys
from pathlib import Path
from patcher.diagnose.logs import diagnose_logs

diagnose_logs([Path(sys.argv[1])], Path(), as_json=True)
"""


def write_log(path: Path, size: int) -> None:
    """A quarter is one line. In the rest, each crash has a command and ranks that no other has."""
    with path.open("w") as log:
        for _ in range(size // 4 // 1000):
            log.write("." * 1000)
        for crash in itertools.count():
            log.write(f"\n{STAMP}+ ./train --shard {crash}\n" + STEP * 60 + TEST)
            for rank in (2 * crash, 2 * crash + 1):
                log.write(f"{STAMP}[rank{rank}]: RuntimeError: CUDA error: an illegal memory access was encountered\n")
            if log.tell() >= size:
                return


def measure(path: Path) -> str:
    command = [sys.executable, "-c", DIAGNOSE, str(path)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        faults = json.load(process.stdout)["faults"]
        usage = os.wait4(process.pid, 0)[2]
    seconds, size = time.perf_counter() - start, path.stat().st_size / MB
    return (
        f"{size:,.0f} MB: {faults:,} faults, peak RSS {usage.ru_maxrss * 1024 / MB:.1f} MB, "
        f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {size / seconds:.1f} MB/s"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for size in (5 * MB, 1000 * MB):
            write_log(path := Path(folder, "ci.log"), size)
            print(measure(path), flush=True)


if __name__ == "__main__":
    main()
