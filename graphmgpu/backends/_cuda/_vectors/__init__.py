"""The CUDA kernels of iterative solvers."""
