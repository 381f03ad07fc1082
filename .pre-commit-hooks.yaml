- id: kpatch
  name: kpatch
  description: Find wrapping offsets, oversized grids and unordered atomics in Triton, CUDA and HIP kernels.
  entry: kpatch check --force-exclude
  language: python
  # By suffix, since pre-commit has no file type for HIP.
  files: \.(py|cu|cuh|hip|h|hh|hpp|hxx|inl|inc|cc|cpp|cxx)$
  # Each process reads the project for helpers and launches, so one is faster than several.
  require_serial: true
