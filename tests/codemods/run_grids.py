"""Runs the grid fixtures in a process of their own: python tests/codemods/run_grids.py FOLDER DEVICE ROWS...

FOLDER holds a subfolder for each text to run. Prints a JSON object with the outcomes at each number of rows.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch


def outcome(launch, device, rows):
    x = torch.randint(0, 100, (rows, 1024 if device == "cuda" else 16), dtype=torch.int8, device=device)
    expected = x.int() + torch.arange(rows, dtype=torch.int32, device=device)[:, None]
    variants = [{}, {"on_z": True}] if "on_z" in inspect.signature(launch).parameters else [{}]
    try:
        return "right" if all(torch.equal(launch(x, **variant), expected) for variant in variants) else "wrong"
    except RuntimeError as error:
        return "refused" if "invalid argument" in str(error) else str(error)


def main(root, device, *sizes):
    sys.dont_write_bytecode = True
    found = {}
    for folder in sorted(Path(root).iterdir()):
        sys.path.insert(0, str(folder))
        launch = importlib.import_module("kernel").add_row_numbers
        found[folder.name] = [outcome(launch, device, int(rows)) for rows in sizes]
        for path in folder.glob("*.py"):
            sys.modules.pop(path.stem, None)
        sys.path.pop(0)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
