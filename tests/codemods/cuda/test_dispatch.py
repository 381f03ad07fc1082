"""Every case of a dispatch macro is read, and every value of a template's flag."""

import pytest

from tests.codemods.cuda.snippets import GRIDS, INCLUDES, OFFSETS, changed_lines, findings, texts

MACROS = """
#define SWITCH(C, N, ...) [&] { if (C) { constexpr bool N = true; return __VA_ARGS__(); } \\
  else { constexpr bool N = false; return __VA_ARGS__(); } }()
#define BY_INDEX(C, T, ...) if (C) { using T = int64_t; __VA_ARGS__ } else { using T = int; __VA_ARGS__ }
#define CASE(V, N, ...) case V: { constexpr int N = V; __VA_ARGS__ break; }
#define BY_WIDTH(V, N, ...) switch (V) { CASE(8, N, __VA_ARGS__) CASE(1, N, __VA_ARGS__) }
"""
LAUNCH = "kernel<T><<<num_tokens, 256>>>(x, hidden_size);"
FLAGGED = "if constexpr (P) x[threadIdx.x] = 0; else x[blockIdx.x * hidden_size] = 1;"


def source(parameter, body, host):
    kernel = f"template <{parameter} P> __global__ void kernel(float* x, int hidden_size) {{\n{body}\n}}"
    return f"{INCLUDES}{MACROS}{kernel}\nvoid run(float* x, int num_tokens, int hidden_size, int c) {{\n{host}\n}}\n"


@pytest.mark.parametrize(
    ("parameter", "body", "host"),
    [
        ("bool", FLAGGED, f"SWITCH(c, T, [&] {{ {LAUNCH} }});"),
        ("bool", FLAGGED, f"if (c) {LAUNCH.replace('T', 'true')} else {LAUNCH.replace('T', 'false')}"),
        ("class", "P row = blockIdx.x; x[row * hidden_size] = 1;", f"BY_INDEX(c, T, {{ {LAUNCH} }})"),
        ("class", "P row = blockIdx.x; x[row * hidden_size] = 1;", f"BY_INDEX(c, T, int unused = 0; {LAUNCH})"),
    ],
)
def test_a_fault_of_a_later_case_is_found(parameter, body, host):
    (finding,) = findings(source(parameter, body, host), OFFSETS)
    assert finding.fixable


def test_a_case_keeps_the_test_that_leads_to_it():
    host = f"BY_INDEX((int64_t)num_tokens * hidden_size > 2147483647, T, {{ {LAUNCH} }})"
    assert findings(source("class", "P row = blockIdx.x; x[row * hidden_size] = 1;", host), OFFSETS) == []


def test_no_gate_rests_on_the_first_case_s_constant():
    text = source("int", "x[blockIdx.x * (hidden_size / P)] = 1;", f"BY_WIDTH(c, T, {{ {LAUNCH} }})")
    (plain,) = texts(text, OFFSETS)
    assert "(int64_t)blockIdx.x" in plain


def test_deep_nesting_reads_each_case_and_offers_no_gate():
    host = LAUNCH
    for name in "ABCDEFGHIJKLMNOT":
        host = f"SWITCH(c == '{name}', {name}, [&] {{ {host} }});"
    (plain,) = texts(source("bool", FLAGGED, host), OFFSETS)
    assert "(int64_t)blockIdx.x" in plain


def test_a_grid_inside_the_block_is_capped_once():
    host = "SWITCH(c, T, [&] { dim3 grid(1, num_tokens); kernel<T><<<grid, 1>>>(x, hidden_size); });"
    launch = changed_lines(source("bool", "x[blockIdx.y] = P;", host), GRIDS)[-1]
    assert launch.count("65535") == 1 and "(x, hidden_size, num_tokens)" in launch
