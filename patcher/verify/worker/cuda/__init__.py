"""Running the jobs for CUDA kernels, with torch for memory and the driver for launches."""
