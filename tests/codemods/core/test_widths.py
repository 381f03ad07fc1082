"""The lowering's types against those in Triton's own IR."""

import importlib.util
import itertools
import re

import pytest

from codemods.core.integers import UINT32, Integer
from codemods.triton.concrete import Arguments, ConcreteLaunch
from patcher.diagnose.journal import Tensor
from tests.codemods import snippets

DTYPES = {"p8": "int8", "p16": "int16", "p32": "int32", "p64": "int64", "pu": "uint32"}
SCALARS = {"n": 5, "big": 2**40, "wide": 7, "N": 8}
SETUP = ["pid = tl.program_id(0)", "lanes = tl.arange(0, N)", "small = 3", "huge = 2**40", "high = 2**31"]
SETUP += [f"v{name[1:]} = tl.load({name})" for name in DTYPES]
OPERANDS = ["pid", "n", "big", "wide", "small", "huge", "v8", "v16", "v64", "N"]
SHAPES = ["{} + {}", "{} * {}", "{} // {}", "{} & {}", "{} << {}", "tl.minimum({}, {})", "tl.where(pid < n, {}, {})"]
PAIRS = [pair for pair in itertools.product(OPERANDS, repeat=2) if pair != ("N", "N")]
EXPRESSIONS = [shape.format(*pair) for place, shape in enumerate(SHAPES) for pair in PAIRS[place % 3 :: 3]]
EXPRESSIONS += ["vu * pid", "vu + N", "high", "high + pid", "-v16", "~v8", "1 << n", "1 << v64", "v16 * 3"]
EXPRESSIONS += ["tl.cdiv(n, N)", "tl.cdiv(big, n)", "tl.num_programs(0)", "tl.sum(lanes)", "tl.max(lanes.to(tl.int64))"]
EXPRESSIONS += ["pid.to(tl.int64) * n", "big.to(tl.int32)", "pid.to(v64.dtype)", "pid.to(p16.dtype.element_ty)"]
EXPRESSIONS += ["tl.abs(v16)", "(pid < n) * n", "(pid < n) * N", "pid | (pid < n)", "tl.where(pid < n, N, 3)"]
EXPRESSIONS += ["tl.where(pid < n, v8, v16)", "tl.where(pid < n, v16, N)", "tl.full([], 1, tl.int64)"]
COUNTERS = ["range(n)", "range(N)", "range(0, big)", "range(0, n, v64)", "range(v64, n)"]


def test_each_value_has_the_type_that_triton_gives_it(tmp_path):
    triton = pytest.importorskip("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        pytest.skip("older releases take their signatures in another form")
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    lines = [*SETUP, *(f"tl.store(p8 + ({text}), 0)" for text in EXPRESSIONS)]
    lines += [f"for i{n} in {text}: tl.store(p8 + i{n}, 0)" for n, text in enumerate(COUNTERS)]
    head = f"@triton.jit\ndef kernel({', '.join(DTYPES)}, n, big, wide: tl.int64, N: tl.constexpr):\n    "
    text = "import triton\nimport triton.language as tl\n" + head + "\n    ".join(lines) + "\n"
    (tmp_path / "widths.py").write_text(text)
    spec = importlib.util.spec_from_file_location("widths", tmp_path / "widths.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    signature = {name: f"*{dtype[0]}{dtype.partition('int')[2]}" for name, dtype in DTYPES.items()}
    source = ASTSource(module.kernel, signature | {"n": "i32", "big": "i64", "wide": "i64", "N": "constexpr"}, {"N": 8})
    target, context = GPUTarget("cuda", 90, 32), ir.context()
    backend = make_backend(target)
    options = backend.parse_options({"sanitize_overflow": False})
    ir.load_dialects(context)
    backend.load_dialects(context)
    made = source.make_ir(target, options, backend.get_codegen_implementation(options), {}, context)
    # An unsigned offset is widened to 64 bits before it is added.
    offsets = re.findall(r"tt.addptr \S+, (\S+) : !tt.ptr<i8>, i(\d+)", str(made))
    unsigned = re.findall(r"(%\S+) = arith.extui \S+ : i32 to i64", str(made))
    theirs = [UINT32 if name in unsigned else Integer(int(bits)) for name, bits in offsets]

    tensors = {name: Tensor(dtype, [1], [1], 0, 1) for name, dtype in DTYPES.items()}
    accesses = ConcreteLaunch(snippets.kernels(text)[0].flow, Arguments([4], SCALARS, tensors)).program().accesses
    ours = [access.address.right.type for access in accesses[len(DTYPES) :]]
    names = [*EXPRESSIONS, *COUNTERS]
    assert not "\n".join(str(row) for row in zip(names, ours, theirs, strict=True) if row[1] != row[2])
