"""What `kpatch diagnose` adds to a healthy Liger run, beside what compute-sanitizer adds.

python -m benchmarks.diagnose FOLDER

FOLDER holds the package `liger_kernel`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time

from patcher.diagnose.sanitizer import find_sanitizer

STEPS = """
import sys, time, torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

device, (steps, tokens) = sys.argv[1], map(int, sys.argv[2:])
vocabulary, hidden = (32_000, 2048) if device == "cuda" else (100, 32)
embed = torch.nn.Embedding(vocabulary, hidden, device=device)
gate, up, head = (torch.nn.Linear(hidden, size, device=device) for size in (hidden, hidden, vocabulary))

def step():
    ids = torch.randint(vocabulary, (tokens,), device=device)
    x = embed(ids)
    loss = LigerCrossEntropyFunction.apply(head(LigerSiLUMulFunction.apply(gate(x), up(x))), ids, *no_weight)
    (loss[0] if isinstance(loss, tuple) else loss).backward()

no_weight = [None] * ("weight" in LigerCrossEntropyFunction.forward.__code__.co_varnames)
wait = torch.cuda.synchronize if device == "cuda" else lambda: None
step()
wait()
start = time.perf_counter()
for _ in range(steps):
    step()
wait()
print(f"seconds a step: {(time.perf_counter() - start) / steps:.9f}", file=sys.stderr)
"""


def measure(command: list[str], folder: str) -> tuple[float, float, str]:
    """The seconds of one step and of the whole command, and its standard output."""
    start = time.perf_counter()
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    step = re.search(r"seconds a step: ([\d.]+)", done.stderr)
    if done.returncode or not step:
        sys.exit(f"{command[0]} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return float(step[1]), time.perf_counter() - start, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
    command = [sys.executable, "-c", STEPS, device, str(options.steps), str(options.tokens)]
    tools = {"alone": [], "kpatch diagnose": [sys.executable, "-m", "patcher", "diagnose", "--format", "json", "--"]}
    if device == "cuda" and (sanitizer := find_sanitizer()):
        tools["compute-sanitizer"] = [sanitizer, "--tool", "memcheck"]
    else:
        print("compute-sanitizer is not measured: it needs to be installed, and a GPU")
    measure(command, options.folder)  # Fills Triton's cache.
    rounds = [{n: measure(t + command, options.folder) for n, t in tools.items()} for _ in range(options.rounds)]
    steps = {name: statistics.median(times[name][0] for times in rounds) for name in tools}
    for name, step in steps.items():
        whole = statistics.median(times[name][1] for times in rounds)
        print(f"{name}: {step * 1e3:.2f} ms a step (×{step / steps['alone']:.2f}), {whole:.1f} s in all")
    (run,) = json.loads(rounds[-1]["kpatch diagnose"][2])["runs"]
    print(f"{len(run['causes'])} causes in {run['launches_examined']} distinct launches, on {device}")


if __name__ == "__main__":
    main()
