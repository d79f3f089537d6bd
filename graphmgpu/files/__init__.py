"""Matrices in files. Import the public names from `graphmgpu`."""
