"""The kernels of iterative solvers: what a device must offer, and those for a CPU."""
