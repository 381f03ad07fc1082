"""Library code: index types that are left open, functors that give their own grid, and array fields."""

import pytest

from tests.codemods.cuda.snippets import (
    GRIDS,
    INCLUDES,
    OFFSETS,
    changed_lines,
    findings,
    reasons,
    row_kernel,
    tall_kernel,
)

OPEN_INDEX = """
template <typename T, typename I>
__global__ void fill(T* x, I num_tokens, I hidden_size) {
  const I token = blockIdx.x;
  x[token * hidden_size + threadIdx.x] = T(0);
}
template <typename T, typename I>
void fill_rows(T* x, I num_tokens, I hidden_size) {
  fill<<<num_tokens, 256>>>(x, num_tokens, hidden_size);
}
"""
FUNCTOR = """
struct Scale {
  struct Params { float* x; int num_tokens; };
  static dim3 get_grid_shape(const Params& params) {
    dim3 grid(%s);
    return grid;
  }
  __device__ void scale(const Params& params) { params.x[blockIdx.x + blockIdx.z] *= 2; }
  __device__ void operator()(const Params& params) { scale(params); }
};
"""
ARRAY_FIELD = """
struct Layout { int step[2]; };
__global__ void gather(float* x, Layout layout) {
  const int i = blockIdx.x;
  x[i * layout.step[%d] + threadIdx.x] = 0;
}
void launch(float* x, int num_tokens, int hidden_size) {
  Layout layout;
  %s
  gather<<<num_tokens, 256>>>(x, layout);
}
"""
EACH_STEP = "layout.step[0] = hidden_size; layout.step[1] = 1;"


def test_an_index_type_that_a_header_leaves_to_its_users_is_tried_with_32_bits():
    (reason,) = reasons({"fill.cuh": OPEN_INDEX}, OFFSETS)
    assert reason == "it wraps where I has 32 bits, and no code in sight chooses that type"


@pytest.mark.parametrize(
    "files",
    [
        {"fill.cu": OPEN_INDEX},
        {"fill.cuh": OPEN_INDEX + "void run(float* x, long m, long n) { fill_rows(x, m, n); }"},
        {"fill.cuh": OPEN_INDEX + "void run(float* x, Count m, Count n) { fill_rows(x, m, n); }"},
        {"fill.cuh": OPEN_INDEX.replace("[token", "[(size_t)token")},
    ],
    ids=["private", "wide", "chosen but unknown", "cast"],
)
def test_other_index_types_are_left_alone(files):
    assert findings(files, OFFSETS) == []


def test_a_default_template_argument_sees_the_arguments_before_it():
    above = """
    template <typename I> struct Shape { I pitch; };
    template <typename I, typename Parent = Shape<I>> struct Rows : Parent {};
    """
    body = "int token = blockIdx.x;\nx[token * rows.pitch] = 0;"
    assert findings(row_kernel(body, above, "Rows<int> rows"), OFFSETS)
    assert not findings(row_kernel(body, above, "Rows<long> rows"), OFFSETS)


def test_a_constant_made_of_template_parameters_is_no_size():
    above = "template <int _r, int _c> struct Tile { enum { Area = _r * _c }; };"
    body = "for (int i = threadIdx.x; i < P::Area; i += 256) x[i] = 0;"
    assert findings(f"{above}\ntemplate <class P> __global__ void clear(float* x) {{ {body} }}", OFFSETS) == []


def test_a_short_macro_that_is_not_in_sight_may_qualify_a_helper():
    above = "DEV void clear(float* x, int token, int hidden_size) { x[token * hidden_size] = 0; }"
    assert findings(row_kernel("clear(x, blockIdx.x, hidden_size);", above), OFFSETS)


def test_a_macro_that_marks_kernels_is_read_by_its_arm_for_gpus():
    mark = "#ifdef __CUDACC__\n#define ENTRY __global__ void\n#else\n#define ENTRY static void\n#endif\n"
    assert findings(mark + tall_kernel().replace("__global__ void", "ENTRY"), GRIDS)


def test_a_functor_is_launched_on_the_grid_that_it_gives():
    (finding,) = findings(FUNCTOR % "1, 1, params.num_tokens", GRIDS)
    assert (finding.line, finding.no_fix) == (5, "it is launched by a function that is not read")
    assert findings(FUNCTOR % "params.num_tokens, 1, 1", GRIDS) == []


def test_a_functor_is_followed_through_a_pack_of_arguments():
    text = """
    struct Clear {
      __device__ void operator()(float* x, int pitch, float value) { x[blockIdx.x * pitch] = value; }
    };
    template <typename F, typename... Rest>
    __global__ void each(float* x, int pitch, F f, Rest... rest) { f(x, pitch, rest...); }
    template <typename F, typename... Rest>
    void launch(float* x, int num_tokens, F f, Rest... rest) { each<<<num_tokens, 1>>>(x, 4096, f, rest...); }
    void clear(float* x, int num_tokens) { launch(x, num_tokens, Clear(), 0.f); }
    """
    assert [finding.kernel for finding in findings(text, OFFSETS)] == ["each"]


def test_the_elements_of_an_array_field_are_told_apart():
    cast = "x[(int64_t)i * layout.step[0] + threadIdx.x] = 0;"
    assert changed_lines(INCLUDES + ARRAY_FIELD % (0, EACH_STEP), OFFSETS) == [cast]
    assert findings(ARRAY_FIELD % (1, EACH_STEP), OFFSETS) == []


def test_a_write_at_an_unknown_index_may_reach_any_element():
    (finding,) = findings(ARRAY_FIELD % (1, f"{EACH_STEP} layout.step[pick()] = hidden_size;"), OFFSETS)
    assert "hidden_size" in finding.message


def test_an_array_field_that_is_lent_out_does_not_keep_its_elements():
    text = ARRAY_FIELD % (1, f"{EACH_STEP} rearrange(layout.step);")
    assert findings(text.replace("step", "strides"), OFFSETS, possible=True)


def test_a_count_that_an_array_field_cuts_down_is_reported_without_a_fix():
    text = """
    struct Batch { int counts[4]; };
    __global__ void clear(float* x, Batch batch) {
      for (long i = threadIdx.x; i < batch.counts[blockIdx.x]; i += 256) x[i] = 0;
    }
    void launch(float* x, const std::vector<Tensor>& tensors) {
      Batch batch;
      for (int t = 0; t < 4; ++t) batch.counts[t] = tensors[t].numel();
      clear<<<4, 256>>>(x, batch);
    }
    """
    assert reasons(text, OFFSETS) == ["the field counts is an array, which may be read through a pointer"]
