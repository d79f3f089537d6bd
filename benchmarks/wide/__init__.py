"""Jobs drawn from a seed, each beside the faster of CuPy and PyTorch, with the worst ratios first.

Each run takes a new seed. `python -m benchmarks.wide --seed SEED` repeats one, and `--job NAME`
narrows it to those of one name.
"""

from benchmarks.wide.running import report

__all__ = ["report"]
