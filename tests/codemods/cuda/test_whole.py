"""A kernel that is patched is cured of all that a roomier size model shows."""

import pytest

from codemods.findings import Confidence
from codemods.patches import KernelId
from codemods.request import Form, Request
from codemods.search import find_patches
from tests.codemods.cuda.snippets import GRIDS, OFFSETS, ROOT, findings, project_of, row_kernel, tall_kernel, texts

LIKELY = "x[blockIdx.x * hidden_size] = 1;"
ROOMY = "x[blockIdx.x * 64 + threadIdx.x] = 2;"
KERNEL = frozenset({KernelId(ROOT / "kernel.cu", "kernel")})
BATCHED = tall_kernel(launch="kernel<<<dim3(1, batch_size), 256>>>(x, 0, 0, 0);", extra="int batch_size")


def planned(text, rule, whole=True, **options):
    project = project_of(text)
    return find_patches(project, Request(frozenset(project.files), whole=whole, **options), [rule])


def confidences(patches):
    return [finding.confidence for patch in patches for finding in patch.findings]


def test_a_likely_offset_brings_the_others():
    text = row_kernel(f"{LIKELY}\n{ROOMY}")
    assert confidences(planned(text, OFFSETS, whole=False)) == [Confidence.LIKELY]
    (patch,) = planned(text, OFFSETS)
    assert confidences([patch]) == [Confidence.LIKELY, Confidence.POSSIBLE]
    assert [candidate.is_gated for candidate in patch.candidates] == [False, True]
    for candidate in patch.candidates:
        (after,) = project_of(text).edited(candidate.edits).sources.changed.values()
        assert b")blockIdx.x * 64" in after
        assert planned(after, OFFSETS) == planned(after, OFFSETS, touched=KERNEL) == []


def test_a_kernel_with_no_finding_is_left_alone_unless_it_was_touched():
    assert planned(row_kernel(ROOMY), OFFSETS) == []
    assert confidences(planned(row_kernel(ROOMY), OFFSETS, touched=KERNEL)) == [Confidence.POSSIBLE]


def test_an_ignored_finding_brings_nothing():
    assert planned(row_kernel(f"{LIKELY}  // kpatch: ignore[int64-offsets]\n{ROOMY}"), OFFSETS) == []


def test_a_long_grid_brings_offsets():
    assert confidences(planned(tall_kernel("x[blockIdx.y * 64] = 1;"), OFFSETS)) == [Confidence.POSSIBLE]


def test_an_offset_brings_a_possible_axis():
    wrapping = BATCHED.replace("x[blockIdx.y]", "x[blockIdx.y * num_tokens * hidden_size]")
    wrapping = wrapping.replace("x, 0, 0, 0", "x, num_tokens, hidden_size, batch_size")
    assert planned(BATCHED, GRIDS) == planned(wrapping, GRIDS, whole=False) == []
    assert confidences(planned(wrapping, GRIDS)) == [Confidence.POSSIBLE]
    assert confidences(planned(BATCHED, GRIDS, touched=KERNEL)) == [Confidence.POSSIBLE]


def test_the_gated_form_can_be_asked_for():
    (patch,) = planned(tall_kernel(), GRIDS, form=Form.GATED)
    assert [candidate.is_gated for candidate in patch.candidates] == [True]


@pytest.mark.parametrize("count", ["(int)(num_rows * hidden_size)", "num_tokens * hidden_size"])
def test_twin_launches_that_each_cut_a_count_down_are_both_mended(count):
    launch = f"kernel<<<8, 256>>>(x, num_tokens, {count}, 0);"
    body = "for (int64_t i = threadIdx.x; i < hidden_size; i += 256) x[i] = 1;"
    text = row_kernel(body, extra="int64_t num_rows", launch=f"if (x) {launch}\nelse {launch}")
    after = texts(text, OFFSETS)[0]
    assert launch not in after
    assert findings(after, OFFSETS) == []


def test_a_vector_of_literals_is_known():
    body = "const int2 step = make_int2(1, 2);\nx[blockIdx.x * step.x * step.y * step.x] = 1;"
    assert findings(row_kernel(body), OFFSETS) == []


def test_a_variable_that_a_loop_only_sets_is_no_second_finding():
    search = "for (int i = 0; i < 4; ++i) if (x[i] > 0) found = blockIdx.x * hidden_size;"
    text = row_kernel(f"int found = 0;\n{search}\nx[found + 1] = 1;")
    assert [finding.subject for finding in findings(text, OFFSETS)] == ["blockIdx.x * hidden_size"]
    assert "int64_t found = 0;" in texts(text, OFFSETS)[0]
