"""CUDA and HIP C++: reading kernels and their launches, and the rules."""
