"""Runs fixtures' scenarios in a process of their own, since Triton settles on interpreting or compiling at import.

    python tests/codemods/run_scenarios.py interpret|compile|gpu [CASE ...]

Prints a JSON object with the outcome of each `<case>/before` and `<case>/after` that it runs.
"""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "fixtures" / "triton" / "int64-offsets"
ATOMICS = FIXTURES.with_name("release-atomics")


class Hopper:
    """As much of a driver as Triton needs to compile for sm_90."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)

    def get_benchmarker(self):
        """Triton 3.2 asks for one to autotune with, even in the interpreter. With one config it is never called."""


def compile_in_place_of_launching(binaries):
    """Each launch is compiled as given, and again with every integer argument equal to 1."""
    import triton

    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **keywords):
        pairs = zip(self.params, args, strict=False)
        ones = [1 if type(arg) is int and not parameter.is_constexpr else arg for parameter, arg in pairs]
        binaries.extend(run(self, *given, grid=grid, warmup=True, **keywords).asm["cubin"] for given in (args, ones))

    triton.runtime.driver.set_active(Hopper())
    triton.JITFunction.run = compile_only


def missing_feature(folder):
    import triton

    text = "".join(path.read_text() for path in folder.glob("*.py"))
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    if "make_block_ptr" in text and version >= (3, 9):
        return "block pointers"
    if "make_tensor_descriptor" in text and not hasattr(triton.language, "make_tensor_descriptor"):
        return "tensor descriptors"
    return None


def is_right(folder, device):
    sys.path.insert(0, str(folder))
    try:
        return runpy.run_path(str(folder.parent / "scenario.py"))["is_right"](device)
    finally:
        sys.path.remove(str(folder))
        for path in folder.glob("*.py"):
            sys.modules.pop(path.stem, None)


def outcome(folder, mode, binaries):
    if feature := missing_feature(folder):
        return f"skipped: this release of triton has no {feature}"
    binaries.clear()
    try:
        right = is_right(folder, "cuda" if mode == "gpu" else "cpu")
    except Exception:
        return traceback.format_exc()
    if mode == "compile":
        return "compiled" if binaries and all(binaries) else "launched nothing"
    return "right" if right else "wrong"


def main(mode, *cases):
    os.environ["TRITON_INTERPRET"] = "1" if mode == "interpret" else "0"
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(FIXTURES))
    binaries = []
    if mode == "compile":
        compile_in_place_of_launching(binaries)
    folders = sorted([*FIXTURES.glob("*/after"), *FIXTURES.glob("*/before")])
    # An unordered protocol may hang a GPU, and shows nothing elsewhere.
    folders += [] if mode == "gpu" else sorted(ATOMICS.glob("*/after"))
    chosen = {f"{f.parent.name}/{f.name}": f for f in folders if f.with_name("scenario.py").exists()}
    wanted = (name for name, folder in chosen.items() if not cases or folder.parent.name in cases)
    print(json.dumps({name: outcome(chosen[name], mode, binaries) for name in wanted}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
