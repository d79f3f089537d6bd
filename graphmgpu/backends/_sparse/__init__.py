"""Sparse matrices in the form that kernels take, and the kernels for a CPU."""
