"""Times graphmgpu beside its peers: `python -m benchmarks --help`."""

#: What a part reports after this line is printed, and is not written into the manual.
DETAILS = "\nIn more detail:"
