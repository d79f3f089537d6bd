"""Tile kernels, streams and events for the CPU and for CUDA. Private."""
