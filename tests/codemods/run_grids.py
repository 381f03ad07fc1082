"""Runs the grid fixtures in a process of their own: python tests/codemods/run_grids.py FOLDER DEVICE ROWS...

FOLDER holds a subfolder for each text to run. Prints a JSON object with the outcomes at each number of rows.
With `compile` as the DEVICE, each launch is compiled for sm_90 and not run.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch
import triton
from run_scenarios import Hopper, compile_in_place_of_launching
from triton.runtime import interpreter


def outcome(launch, device, rows):
    x = torch.randint(0, 100, (rows, 1024 if device == "cuda" else 16), dtype=torch.int8, device=device)
    expected = x.int() + torch.arange(rows, dtype=torch.int32, device=device)[:, None]
    variants = [{}, {"on_z": True}] if "on_z" in inspect.signature(launch).parameters else [{}]
    try:
        results = [launch(x, **variant) for variant in variants]
        return "right" if all(torch.equal(result, expected) for result in results) else "wrong"
    except RuntimeError as error:
        return "refused" if "invalid argument" in str(error) else str(error)


def compiled(launch, binaries, rows):
    binaries.clear()
    result = outcome(launch, "cpu", rows)
    return "compiled" if result in ("right", "wrong") and binaries and all(binaries) else result


def let_the_interpreter_autotune():
    """Triton 3.2's needs a driver, and hands the kernel those options of a config that it does not know."""
    triton.runtime.driver.set_active(Hopper())
    if hasattr(interpreter, "RESERVED_KWS"):
        interpreter.RESERVED_KWS += triton.Config({}).all_kwargs()


def main(root, device, *sizes):
    sys.dont_write_bytecode = True
    found, binaries = {}, []
    if device == "compile":
        compile_in_place_of_launching(binaries)
    elif device == "cpu":
        let_the_interpreter_autotune()
    for folder in sorted(Path(root).iterdir()):
        sys.path.insert(0, str(folder))
        launch = importlib.import_module("kernel").add_row_numbers
        found[folder.name] = [
            compiled(launch, binaries, rows) if device == "compile" else outcome(launch, device, rows)
            for rows in map(int, sizes)
        ]
        for path in folder.glob("*.py"):
            sys.modules.pop(path.stem, None)
        sys.path.pop(0)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
