"""Kernels and launches are found however real projects spell them."""

import textwrap

import pytest

from tests.codemods.snippets import IMPORTS, findings, kernels, patched

DEF = """def kernel(x_ptr, stride, BLOCK: tl.constexpr):
    tl.store(x_ptr + tl.program_id(0) * stride + tl.arange(0, BLOCK), 0)
"""
JIT = f"@triton.jit\n{DEF}"
NESTED = textwrap.indent(JIT, "    ")
TL = "import triton.language as tl\n"

KERNELS = {
    "decorator": IMPORTS + JIT,
    "decorator with options": f"{IMPORTS}@triton.jit(do_not_specialize=['stride'])\n{DEF}",
    "bare jit": f"from triton import jit\n{TL}@jit\n{DEF}",
    "renamed jit": f"from triton import jit as gpu\n{TL}@gpu\n{DEF}",
    "renamed triton": f"import triton as tr\n{TL}@tr.jit\n{DEF}",
    "re-exported": f"from house.triton_utils import tl, triton\n{JIT}",
    "import under try": f"try:\n    import triton\n    {TL}except ImportError:\n    triton = tl = None\n{JIT}",
    "jit after the def": f"{IMPORTS}{DEF}kernel = triton.jit(kernel)\n",
    "jit and autotune after the def": f"{IMPORTS}{DEF}fast = triton.autotune([], key=[])(triton.jit(kernel))\n",
    "house wrappers": f"{IMPORTS}@libentry()\n@libtuner(configs=tuned('k'), key=[])\n{JIT}",
    "static method": f"{IMPORTS}class Op:\n    @staticmethod\n{NESTED}",
    "under an if": f"{IMPORTS}if HAS_TRITON:\n{NESTED}",
    "in a function": f"{IMPORTS}def build():\n{NESTED}    return kernel\n",
    "imports in a function": f"def build():\n    import triton\n    {TL}{NESTED}    return kernel\n",
    "gluon": "from triton.experimental import gluon\nfrom triton.experimental.gluon import language as gl\n"
    + f"@gluon.jit\n{DEF.replace('tl.', 'gl.')}",
    "full names": "import triton\n" + JIT.replace("tl.", "triton.language."),
}
NOT_KERNELS = {
    "no decorator": IMPORTS + DEF,
    "numba": f"from numba import jit\n{TL}@jit\n{DEF}",
    "torchscript": f"{IMPORTS}@torch.jit.script\n{DEF}",
    "source in a string": f'{IMPORTS}SOURCE = """\n{JIT}"""\n',
}


@pytest.mark.parametrize("text", KERNELS.values(), ids=KERNELS)
def test_kernel_is_found_and_patched(text):
    assert [(finding.kernel, finding.fixable) for finding in findings(text)] == [("kernel", True)]
    assert findings(patched(text)) == []


@pytest.mark.parametrize("text", NOT_KERNELS.values(), ids=NOT_KERNELS)
def test_is_no_kernel(text):
    assert kernels(text) == []


def test_kernels_of_one_name_stay_apart():
    text = f"{IMPORTS}class A:\n{NESTED}class B:\n{NESTED}"
    assert sorted(kernel.function.id.ordinal for kernel in kernels(text)) == [0, 1]


LAUNCHES = {
    "inline grid": "kernel[(7,)](x, 5, 64)",
    "grid with no brackets": "kernel[7,](x, 5, 64)",
    "list": "kernel[[7]](x, 5, 64)",
    "keywords": "kernel[(7,)](BLOCK=64, stride=5, x_ptr=x, num_warps=4)",
    "variable": "grid = (7,)\nkernel[grid](x, 5, 64)",
    "grid assigned twice": "grid = (9,)\nother[grid](x)\ngrid = (7,)\nkernel[grid](x, 5, 64)",
    "lambda": "kernel[lambda meta: (triton.cdiv(400, meta['BLOCK']),)](x, 5, BLOCK=64)",
    "nested def": "def grid(meta):\n    return (triton.cdiv(400, meta['BLOCK']),)\nkernel[grid](x, 5, 64)",
    "helper call": "kernel[grid_of(6)](x, 5, 64)",
    "starred arguments": "args = (x, 5)\nkernel[(7,)](*args, 64)",
    "starred keywords": "given = dict(stride=5)\ngiven['BLOCK'] = 64\nkernel[(7,)](x, **given)",
    "wrap_triton": "torch.library.wrap_triton(kernel)[(7,)](x, 5, 64)",
    "held in a variable": "chosen = kernel\nchosen[(7,)](x, 5, 64)",
    "picked by an expression": "chosen = kernel if x.is_cuda else other\nchosen[(7,)](x, 5, 64)",
    "picked by an if": "if x.is_cuda:\n    chosen = kernel\nelse:\n    chosen = other\nchosen[(7,)](x, 5, 64)",
    "run": "kernel.run(x, 5, 64, grid=(7,), warmup=False)",
    "result kept": "cache[0] = kernel[(7,)](x, 5, 64)",
    "returned": "return kernel[(7,)](x, 5, 64)",
    "under with": "with torch.cuda.device(x.device):\n    kernel[(7,)](x, 5, 64)",
    "in a loop": "for part in x:\n    kernel[(7,)](part, 5, 64)",
    "in an except": "try:\n    other(x)\nexcept ValueError:\n    kernel[(7,)](x, 5, 64)",
    "in a closure": "rows = 7\ndef call():\n    kernel[(rows,)](x, 5, 64)\nreturn call",
    "in a lambda": "return bench(lambda: kernel[(7,)](x, 5, 64))",
    "in a comprehension": "return [kernel[(7,)](part, 5, 64) for part in x]",
}


def launcher(body):
    return f"def grid_of(n):\n    return (n + 1,)\ndef launch(x):\n{textwrap.indent(body, '    ')}\n"


def seen(files):
    [kernel] = kernels(files)
    return [
        (launch.grid and launch.grid[0].number, launch.arguments["stride"].number, launch.arguments["BLOCK"].number)
        for launch in kernel.launches
    ]


@pytest.mark.parametrize("body", LAUNCHES.values(), ids=LAUNCHES)
def test_launch_is_read_and_bounds_the_kernel(body):
    text = IMPORTS + JIT + launcher(body)
    assert seen(text) == [(7, 5, 64)]
    assert findings(text) == []


@pytest.mark.parametrize(
    ("imports", "name"),
    [
        ("from pack.ops import kernel", "kernel"),
        ("from .ops import kernel as renamed", "renamed"),
        ("from . import ops", "ops.kernel"),
        ("import pack.ops", "pack.ops.kernel"),
        ("from pack import kernel", "kernel"),
        ("from .ops import *", "kernel"),
    ],
)
def test_launch_from_another_module(imports, name):
    files = {
        "pack/__init__.py": "from .ops import kernel\n",
        "pack/ops.py": IMPORTS + JIT,
        "pack/api.py": f"{imports}\n{launcher(f'{name}[(7,)](x, 5, 64)')}",
    }
    assert seen(files) == [(7, 5, 64)]


@pytest.mark.parametrize("owner", ["self", "Op"])
def test_launch_of_a_static_method(owner):
    call = f"    def launch(self, x):\n        {owner}.kernel[(7,)](x, 5, 64)\n"
    assert seen(KERNELS["static method"] + call) == [(7, 5, 64)]


def test_grid_of_two_ranks():
    [kernel] = kernels(IMPORTS + JIT + launcher("kernel[(7, 2) if x.is_cuda else (14,)](x, 5, 64)"))
    [launch] = kernel.launches
    assert [[arm.number for arm in axis.args[1:]] for axis in launch.grid] == [[7, 14], [2, 1], [1, 1]]


def test_autotune_and_heuristics_supply_parameters():
    wrappers = (
        "@triton.heuristics({'stride': lambda args: 5})\n"
        "@triton.autotune([triton.Config({'BLOCK': size}) for size in (32, 64)], key=[])\n"
    )
    [kernel] = kernels(IMPORTS + wrappers + JIT + launcher("kernel[(7,)](x)"))
    [launch] = kernel.launches
    assert launch.arguments["stride"].number == 5
    assert [config["BLOCK"].number for config in launch.configs] == [32, 64]


def test_one_large_launch_among_small_ones_is_enough():
    body = "kernel[(7,)](x, 5, 64)\nrows, cols = x.shape\nkernel[(rows,)](x, x.stride(0), 64)"
    assert len(findings(IMPORTS + JIT + launcher(body))) == 1
