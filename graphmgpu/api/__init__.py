"""Checks and docstrings of the public functions. Import them from `graphmgpu`."""
