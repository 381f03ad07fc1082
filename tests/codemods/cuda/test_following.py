"""A size is followed through operators, accessors, templates, fields, helpers and loops, and widened on the way."""

import pytest

from codemods.cuda.analysis import Analysis
from codemods.cuda.overflows import Overflow
from codemods.cuda.ranked import Ranked
from codemods.cuda.repairs import Repairs
from codemods.cuda.sources import Sources
from codemods.cuda.values import Effect, Op, ancestors, is_global
from codemods.cuda.widening import Plan, Widener
from codemods.patches import NoFix, apply_edits
from codemods.request import Request
from tests.codemods.cuda.snippets import INCLUDES, OFFSETS, ROOT, changed_lines, each, findings, reasons, row_kernel
from tests.codemods.cuda.test_fixtures import compile_with

FILE = ROOT / "kernel.cu"


def read(text):
    analysis = Analysis(Sources({FILE: text.encode()}))
    kernel = analysis.kernels_in([FILE])[0]
    assert not analysis.sources.skipped
    return analysis, kernel


def launched(body, above="", parameters="const std::vector<int64_t>& shape, Tensor x"):
    """The `n` that host code hands to a kernel."""
    text = f"{above}\n__global__ void k(long n) {{}}\nvoid run({parameters}) {{ {body}\nk<<<1, 1>>>(n); }}"
    return read(text)[1].launches[0].arguments[0]


def products(view):
    return [value for value in view.trace.values if value.op is Op.MUL]


def widened(text, chosen):
    """The text once the narrow values behind those that are `chosen` have 64 bits."""
    analysis, kernel = read(text)
    view, plan = kernel.views[0], Plan()
    bounds = Ranked(view, Request(frozenset(), False).model)
    everything = ancestors([*view.trace.values, *view.launch.trace.values])
    behind = ancestors(filter(chosen, everything), lambda v: v.args if v.op is not Op.MUL else ())
    values = [value for value in behind if value.type.is_narrow and value.op is not Op.NUMBER]
    widener = Widener(analysis, plan)
    widener.widen(Overflow(view, bounds, values, {}))
    for trace in (view.trace, view.launch.trace, *plan.traces):
        Repairs(widener, trace, bounds).run()
    return apply_edits(text, plan.edits(analysis))


def assigned(name):
    return lambda value: value.op is Op.ASSIGN and value.data.name == name


def test_a_value_knows_its_conditions_and_a_size_its_tensor():
    n = launched("long n = 0; if (x.dim() > 1) n = x.size(0);").origin.args[0]
    assert [condition.holds for condition in n.conditions] == [True]
    assert n.symbol.owner.names == ["x"]
    for size in ("t->ne[1]", "count(t)", "t->rows"):
        assert launched(f"long n = {size};", parameters="tensor* t").symbol.owner.names[0] == "t"


def test_a_parameter_knows_the_call_behind_each_source():
    callers = "void run(int n);\nvoid a() { run(1); }\nvoid b(int m) { if (m < 9) run(m); }"
    symbol = launched("", callers, "int n").symbol
    assert [call.arguments[0] for call in symbol.callers()] == symbol.sources()
    assert [len(call.conditions) for call in symbol.callers()] == [0, 1]


TABLE = """
struct Line { float* p; int step; __device__ float& operator[](int c) const { return p[c * step]; } };
struct Table {
  float* p; int ld;
  __device__ Line operator[](int r) const { return {p + r * ld, 1}; }
  __device__ float& operator()(int r, int c) const { return p[r * ld + c]; }
};
struct Both { Table in; };
"""


@pytest.mark.parametrize(
    "element", ["t[blockIdx.x][0]", "t(blockIdx.x, 0)", "b.in(blockIdx.x, 0)", "b.in[blockIdx.x][0]"]
)
def test_operators_are_followed(element):
    text = row_kernel(f"Table t{{x, hidden_size}};\nBoth b = {{{{x, hidden_size}}}};\n{element} = 1;", TABLE)
    assert any("(int64_t)r * ld" in line for line in changed_lines(text, OFFSETS))
    (store,) = (event for event in read(text)[1].views[0].trace.events if event.effect is Effect.STORE)
    assert is_global(store.value)


ACCESSORS = """
__device__ float first(torch::PackedTensorAccessor32<float, 2> t) { return t[0][0]; }
__global__ void k(torch::PackedTensorAccessor32<float, 2> a) {
  auto row = a[blockIdx.x];
  row[min(row.size(0), 5)] = first(a);
}
__global__ void shares(torch::PackedTensorAccessor32<float, 2> a) { first(a); }
__global__ void apart(torch::PackedTensorAccessor32<float, 1> a) {}
void run(torch::Tensor x, torch::Tensor y) {
  k<<<x.size(0), x.size(1)>>>(x.packed_accessor32<float, 2>());
  shares<<<1, 1>>>(y.packed_accessor32<float, 2>());
  apart<<<1, 1>>>(y.packed_accessor32<float, 1>());
}
"""


@pytest.mark.parametrize("bits", [32, 64])
def test_an_accessor_multiplies_by_its_tensor_s_strides(bits):
    view = read(ACCESSORS.replace("32", str(bits)))[1].views[0]
    assert {(p.type.bits, p.args[1].symbol.query) for p in products(view)} == {(bits, ("stride", i)) for i in (0, 1)}
    (smaller,) = (value for value in view.trace.values if value.op is Op.MIN)
    assert smaller.args[0].origin is view.launch.block.origin
    assert all(is_global(event.value) for event in view.trace.events if event.effect is Effect.STORE)


def test_an_accessor_is_widened_with_all_that_share_its_type():
    lines = widened(ACCESSORS, lambda value: value.op is Op.MUL).splitlines()
    assert [line for line in lines if "32" in line] == [line for line in lines if "apart" in line]
    assert "  row[min(row.size(0), (long long)5)] = first(a);" in lines


def test_an_accessor_from_unread_code_has_no_fix():
    with pytest.raises(NoFix, match="not read"):
        widened(ACCESSORS.replace("x.packed_accessor32<float, 2>()", "pack(x)"), lambda value: value.op is Op.MUL)


TEMPLATES = """
template <class I> struct Job { using index = I; I ld; float* p; };
template <class J> __global__ void k(J j) { typename J::index row = blockIdx.x; j.p[row * j.ld] = 0; }
template <class J> void start(J j, long n) { k<<<n, 1>>>(j); }
"""
INSTANCES = {
    "explicit": ("template void start(Job<int>, long);", [32]),
    "explicit, with arguments": ("template void start<Job<long>>(Job<long>, long);", [64]),
    "deduced": ("void run(Job<int> j) { start(j, 1); }", [32]),
    "passed down": ("template <class I> void mid(Job<I> j) { start(j, 1); }\nvoid run(Job<int> j) { mid(j); }", [32]),
    "not used": ("", [0]),
}


@each(INSTANCES)
def test_a_template_s_types_come_from_its_uses(case):
    assert [products(view)[0].type.bits for view in read(TEMPLATES + case[0])[1].views] == case[1]


def test_each_side_of_a_dispatch_keeps_its_conditions():
    dispatch = "void run(long n) { if (n < INT_MAX) start(Job<int>{}, n); else start(Job<long>{}, n); }"
    views = read(TEMPLATES + dispatch)[1].views
    sides = {products(v)[0].type.bits: [c.conditions[0].holds for c in v.launch.grid.symbol.callers()] for v in views}
    assert sides == {32: [True], 64: [False]}


LOOP = "for (size_t d = 0; d < shape.size(); ++d)"
CARRIED = {
    "by reference": ("int n; fold(shape, n);", f"void fold(Shape s, int& m) {{ m = 1; {LOOP} m *= s[d]; }}"),
    "by pointer": ("int n; fold(shape, &n);", f"void fold(Shape s, int* m) {{ *m = 1; {LOOP} *m *= s[d]; }}"),
    "a helper in the loop": (f"int n = 1; {LOOP} scale(n, shape[d]);", "void scale(int& m, long by) { m *= by; }"),
    "a field": (f"S s{{1}}; {LOOP} s.m *= shape[d]; int n = s.m;", "struct S { int m; };"),
    "a range": ("int n = 1; for (auto size : shape) n *= size;", ""),
}


@each(CARRIED)
def test_a_product_built_in_a_loop_is_carried(case):
    carry = launched(*case).origin
    assert carry.op is Op.CARRY
    assert carry.args[0].number == 1
    assert carry.args[1].origin.op is Op.MUL
    assert carry.args[1].origin.args[0].origin is carry


QUERIES = {
    "shape.back()": ("size", -1),
    "shape.front()": ("size", 0),
    "x.sizes()[2]": ("size", 2),
    "x.strides().back()": ("stride", -1),
    "c10::multiply_integers(x.sizes())": ("product", None),
    "std::accumulate(shape.begin(), shape.end(), 1, std::multiplies<int>())": ("product", None),
    "std::accumulate(shape.begin(), shape.end(), 0)": None,
    "x.size(0), m = x.size(1); std::swap(n, m)": ("size", 1),
}


@pytest.mark.parametrize(("size", "query"), QUERIES.items())
def test_a_size_is_known_in_any_spelling(size, query):
    assert launched(f"long n = {size};").symbol.query == query


def test_an_early_return_keeps_what_it_wrote():
    n = launched("int n; pick(x.dim(), n);", "void pick(int d, int& m) { if (d) { m = 1; return; } m = 2; }")
    assert [part.number for part in n.origin.args] == [1, 2]


def test_a_reference_to_unread_code_is_no_longer_known():
    assert launched("int n = 1; fill(n);", "void fill(int& m);").number is None


def with_field(fill="Span s; s.count = total;", struct="struct Span { int first, count, step; };", below=""):
    return (
        f"{INCLUDES}#include <cstdio>\n#include <numeric>\n#include <vector>\n{struct}\n"
        "__global__ void k(float* x, Span s) { x[min(s.count, 9)] = 0; }\n"
        f"void run(float* x, int64_t total, std::vector<int64_t> shape) {{ {fill} k<<<1, 1>>>(x, s); }}\n{below}\n"
    )


SPLIT = "struct Span { int first; int64_t count; int step; };"
WIDENED = {
    "assigned": (with_field(), [SPLIT, "min(s.count, (int64_t)9)"]),
    "in braces": (with_field("Span s{0, (int)total, 1};"), [SPLIT, "{0, (int64_t)total, 1}"]),
    "designated": (with_field("Span s{.first = 0, .count = (int)total};"), [SPLIT]),
    "through a pointer": (with_field("Span s; Span* p = &s; p->count = total;"), [SPLIT]),
    "a member initialiser": (
        with_field("Span s(total);", "struct Span { int count; Span(int n) : count{n} {} };"),
        ["int64_t count; Span(int64_t n)"],
    ),
    "other readers": (
        with_field(
            below='void show(const Span* s) { printf("%d", s->count); }\n'
            "__global__ void other(Span* s, int* out) { int2 pair{s->count, 0}; *out = max(s->count, pair.x); }"
        ),
        ['printf("%lld", (long long)s->count)', "{(int)(s->count), 0}", "(int64_t)pair.x"],
    ),
    "out-parameters": (
        with_field(
            "Span s; set(total, &s.count);",
            "struct Span { int count; };\nvoid set(int64_t n, int* out) { *out = n; }",
            "int again() { int m; set(1, &m); return m; }",
        ),
        ["int64_t* out", "int64_t m;"],
    ),
    "swapped": (with_field("Span s{0, 1, 2}; s.count = total; std::swap(s.count, s.step);"), ["int64_t count, step;"]),
    "accumulated": (
        with_field("Span s; s.count = std::accumulate(shape.begin(), shape.end(), 1, std::multiplies<int>());"),
        ["(int64_t)1, std::multiplies<int64_t>()"],
    ),
}


@each(WIDENED)
def test_a_field_is_widened(case):
    after = widened(case[0], assigned("count"))
    assert [piece for piece in case[1] if piece not in after] == []


def test_widened_fields_compile(tmp_path):
    texts = [widened(text, assigned("count")).partition("<vector>\n") for text, _ in WIDENED.values()]
    spaces = (f"namespace case{index} {{\n{text[2]}}}\n" for index, text in enumerate(texts))
    (tmp_path / "all.cu").write_text("".join([*texts[0][:2], *spaces]))
    compile_with("nvcc", "-std=c++20", "-Werror=all-warnings", "-c", tmp_path / "all.cu", "-o", tmp_path / "all.o")


FIXED = {
    "size is asserted": with_field(below="static_assert(sizeof(Span) == 12);"),
    "its size": with_field(below="struct Outer { Span s; };\nstatic_assert(sizeof(Outer) == 12);"),
    "offset in it": with_field(below="int at = offsetof(Span, step);"),
    "packed": with_field(struct="struct Span { int count; } __attribute__((packed));"),
    "aligned": with_field(struct="struct alignas(8) Span { int count; };"),
    "union": with_field(below="union Raw { Span s; int words[3]; };"),
    "bit fields": with_field(struct="struct Span { int count : 20; };"),
    "memcpy": with_field(below="void load(Span s, char* from) { memcpy(&s, from, 12); }"),
    "converted": with_field(below="__global__ void raw(int* p) { reinterpret_cast<Span*>(p)->step = 1; }"),
    "address of count": with_field(below="void ask(Span s) { scan(&s.count); }"),
    "the address": with_field(below="__global__ void add(Span* s) { atomicAdd(&s->count, 1); }"),
    "structured binding": with_field(below="void parts(Span s) { auto [a, b, c] = s; }"),
}


@pytest.mark.parametrize(("reason", "text"), FIXED.items(), ids=FIXED)
def test_a_field_that_cannot_grow_has_no_fix(reason, text):
    with pytest.raises(NoFix, match=reason):
        widened(text, assigned("count"))


def test_a_struct_that_is_used_outside_the_given_paths_is_not_changed():
    files = {
        "at.h": "struct At { int offset; };\n",
        "kernel.cu": row_kernel("At at;\nat.offset = blockIdx.x * hidden_size;\nx[at.offset] = 0;", '#include "at.h"'),
        "other.cpp": '#include "at.h"\nAt table[4];\n',
    }
    assert "other.cpp uses it" in reasons(files, OFFSETS, only=["kernel.cu", "at.h"])[0]
    assert reasons(files, OFFSETS) == [None]


@pytest.mark.parametrize(
    ("launch", "name"),
    [
        ("const int rows = tokens.unwrap(); kernel<<<rows, 256>>>(x, rows, hidden_size);", "rows"),
        ("const int rows = (small ? a : b)->ne[2]; kernel<<<rows, 256>>>(x, rows, hidden_size);", "rows"),
        ("kernel<<<count_tokens(x), 256>>>(x, num_tokens, hidden_size);", "count_tokens(x)"),
    ],
)
def test_a_size_from_unread_code_is_called_by_its_variable_or_as_it_is_written(launch, name):
    (finding,) = findings(row_kernel("int row = blockIdx.x;\nx[row * hidden_size] = 1;", launch=launch), OFFSETS)
    assert f"wraps from {name} × hidden_size = 2^31" in finding.message
