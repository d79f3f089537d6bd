"""Sparse kernels for a GPU. They run on the current stream."""
