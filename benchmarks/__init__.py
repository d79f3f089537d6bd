"""Times graphmgpu beside its peers: `python -m benchmarks --help`."""
