"""One CUDA kernel for a chain of functions of each entry, and for a reduction at its end."""
