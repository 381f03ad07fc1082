// Gathers 200,001 rows through ggml's own launcher, from a float table and from a Q8_0 one.
// Build it together with ggml's getrows.cu, before and after patching; docs/figures.md has the command.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "getrows.cuh"

// The few functions of ggml that getrows.cu calls.
void ggml_abort(const char*, int, const char* what, ...) { std::printf("abort: %s\n", what), std::exit(2); }
void ggml_cuda_error(const char*, const char*, const char*, int, const char* what) { ggml_abort("", 0, what); }
void ggml_cuda_set_device(int) {}
const char* ggml_type_name(ggml_type) { return "?"; }
size_t ggml_type_size(ggml_type type) { return type == GGML_TYPE_Q8_0 ? sizeof(block_q8_0) : 4; }
size_t ggml_element_size(const ggml_tensor* tensor) { return ggml_type_size(tensor->type); }

constexpr int kRows = 200001, kTableRows = 1009, kColumns = 512;

template <typename T>
ggml_tensor upload(ggml_type type, const std::vector<T>& data, int64_t columns, int64_t rows) {
  ggml_tensor tensor = {};
  const size_t bytes = data.size() * sizeof(T), sizes[] = {ggml_type_size(type), bytes / rows, bytes, bytes};
  const int64_t shape[] = {columns, rows, 1, 1};
  tensor.type = type;
  for (int axis = 0; axis < 4; ++axis) tensor.ne[axis] = shape[axis], tensor.nb[axis] = sizes[axis];
  cudaMalloc(&tensor.data, bytes);
  cudaMemcpy(tensor.data, data.data(), bytes, cudaMemcpyHostToDevice);
  return tensor;
}

int entry(int row, int column) { return (row * 7 + column * 3) % 251 - 125; }

bool gather(const char* name, ggml_tensor table) {
  std::vector<int> ids(kRows);
  for (int row = 0; row < kRows; ++row) ids[row] = row * 31 % kTableRows;
  std::vector<float> got(size_t(kRows) * kColumns, 1e9f);
  ggml_tensor index = upload(GGML_TYPE_I32, ids, kRows, 1), out = upload(GGML_TYPE_F32, got, kColumns, kRows);
  out.src[0] = &table, out.src[1] = &index;
  ggml_backend_cuda_context context(0);

  ggml_cuda_op_get_rows(context, &out);
  if (cudaError_t error = cudaGetLastError()) return std::printf("%s: %s\n", name, cudaGetErrorString(error)), false;
  cudaStreamSynchronize(context.stream());
  cudaMemcpy(got.data(), out.data, got.size() * sizeof(float), cudaMemcpyDeviceToHost);
  size_t wrong = 0, launches = 0;
  for (size_t i = 0; i < got.size(); ++i) wrong += got[i] != entry(ids[i / kColumns], i % kColumns);

  cudaGraph_t graph;
  cudaStreamBeginCapture(context.stream(), cudaStreamCaptureModeRelaxed);
  ggml_cuda_op_get_rows(context, &out);
  cudaStreamEndCapture(context.stream(), &graph);
  cudaGraphGetNodes(graph, nullptr, &launches);
  std::printf("%s: %zu of %zu values wrong, in %zu launch\n", name, wrong, got.size(), launches);
  return wrong == 0 && launches == 1;
}

int main() {
  std::vector<float> floats(kTableRows * kColumns);
  std::vector<block_q8_0> blocks(floats.size() / QK8_0);
  for (size_t i = 0; i < floats.size(); ++i) {
    floats[i] = blocks[i / QK8_0].qs[i % QK8_0] = entry(i / kColumns, i % kColumns);
    blocks[i / QK8_0].d = __float2half(1.0f);
  }
  const bool plain = gather("float", upload(GGML_TYPE_F32, floats, kColumns, kTableRows));
  const bool quantised = gather("q8_0", upload(GGML_TYPE_Q8_0, blocks, kColumns, kTableRows));
  return plain && quantised ? 0 : 1;
}
