"""However a file is saved, it gets the same patch and keeps every other byte."""

import pytest

from tests.codemods.cuda.snippets import (
    ATOMICS,
    GRIDS,
    OFFSETS,
    candidates,
    findings,
    flag_kernel,
    row_kernel,
    tall_kernel,
)

# Each `@` takes an accent, or a plain letter.
NOTE = '/* caf@ */ puts("d@j@");'
IN_MACRO = "#define GO(n) \\\n  kernel<<<dim3(1, n), 256>>>( \\\n    x, n, hidden_size);\nGO(num_tokens)"
SAMPLES = {
    "offsets": (OFFSETS, 2, row_kernel(f"{NOTE} int i = blockIdx.x * hidden_size;  // r@sum@\nx[i] = 0;", "// na@ve")),
    "offsets with a string in the launch": (
        OFFSETS,
        2,
        row_kernel(
            "x[blockIdx.x * hidden_size] = 0;",
            launch='kernel<<<num_tokens, 256>>>(x, /* caf@ */\n  sizeof("@"), hidden_size);  // d@j@',
        ),
    ),
    "grids": (
        GRIDS,
        2,
        tall_kernel(
            f"// na@ve\n__shared__ float s;\n\n{NOTE} if (blockIdx.y % 2) return;\nx[blockIdx.y] = s;  // r@sum@"
        ),
    ),
    "grids in a macro": (GRIDS, 1, tall_kernel(f"{NOTE} x[blockIdx.y] = 1;", launch=IN_MACRO)),
    "grids with a string in the size": (
        GRIDS,
        2,
        tall_kernel(launch='kernel<<<dim3(1, num_tokens * size_of("caf@")), 256>>>(x, num_tokens, hidden_size);'),
    ),
    "atomics": (
        ATOMICS,
        1,
        flag_kernel(f"{NOTE}\nif (out[0])\n  atomicExch(flag, 1);", "while (!atomicAdd(flag, 0)) {}  // voil@"),
    ),
}
SPELLINGS = {
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "tabs": lambda data: b"\n".join(map(with_tabs, data.split(b"\n"))),
    "UTF-8": lambda data: data.replace(b"@", "é😀".encode()),
    "latin-1": lambda data: data.replace(b"@", "é".encode("latin-1")),
    "no last newline": lambda data: data.rstrip(b"\n"),
    "BOM, CRLF and UTF-8": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n").replace(b"@", "é".encode()),
}


def with_tabs(line):
    code = line.lstrip(b" ")
    return b"\t" * ((len(line) - len(code)) // 2) + code


@pytest.mark.parametrize("respell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(("rule", "count", "text"), SAMPLES.values(), ids=SAMPLES)
def test_patching_and_respelling_commute(rule, count, text, respell):
    plain, respelled = text.encode(), respell(text.encode())
    expected = [respell(files["kernel.cu"]) for files in candidates(plain, rule)]
    assert len(expected) == count
    assert [files["kernel.cu"] for files in candidates(respelled, rule)] == expected
    assert [f.line for f in findings(respelled, rule)] == [f.line for f in findings(plain, rule)]


@pytest.mark.parametrize("rule", [OFFSETS, GRIDS])
def test_a_bom_stays_first_when_the_kernel_opens_the_file(rule):
    text = tall_kernel("x[blockIdx.y * hidden_size] = 1;")
    data = b"\xef\xbb\xbf" + text[text.index("__global__") :].encode()
    assert candidates(data, rule)[1]["kernel.cu"].startswith(b"\xef\xbb\xbftemplate <")


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_column_counts_characters(encoding):
    text = row_kernel("/* é */ x[blockIdx.x * hidden_size] = 0;")
    assert [finding.column for finding in findings(text.encode(encoding))] == [len("  /* é */ x[") + 1]


def test_a_raw_string_over_several_lines_is_not_indented():
    literal = 'R"(one\ntwo)"'
    text = tall_kernel("puts(TEXT);\nx[blockIdx.y] = 1;").replace("TEXT", literal)
    assert [literal.encode() in files["kernel.cu"] for files in candidates(text, GRIDS)] == [True, True]
