// A native program whose offset wraps, for `kpatch diagnose`.
#include <cstdio>
#include <cstdlib>

__global__ void add_bias_kernel(float* x, float bias, int hidden_size) {
  const int token = blockIdx.x;
  const int offset = token * hidden_size;
  for (int col = threadIdx.x; col < hidden_size; col += blockDim.x) {
    x[offset + col] += bias;
  }
}

cudaError_t add_bias(float* x, int num_tokens, int hidden_size) {
  add_bias_kernel<<<num_tokens, 256>>>(x, 1.0f, hidden_size);
  return cudaDeviceSynchronize();
}

int main(int, char** argv) {
  const int num_tokens = std::atoi(argv[1]), hidden_size = std::atoi(argv[2]);
  float* x;
  cudaError_t error = cudaMalloc(&x, sizeof(float) * num_tokens * hidden_size);
  if (error == cudaSuccess) error = add_bias(x, num_tokens, hidden_size);
  if (error != cudaSuccess) std::fprintf(stderr, "CUDA error: %s\n", cudaGetErrorString(error));
  return error != cudaSuccess;
}
