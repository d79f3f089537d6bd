"""Your own kernel over rows. Each task takes a few batches through one scratch buffer."""

import numpy as np
from drawing import arguments, draw

import graphmgpu as gm

POINTS = 128


def closest_pair(rows, distances):
    """For each set of points on a line, the smallest distance between two of them."""
    np.subtract(rows[:, :, None], rows[:, None, :], out=distances)
    np.abs(distances, out=distances)
    distances.reshape(len(rows), -1)[:, :: POINTS + 1] = np.inf
    return distances.min(axis=(1, 2))


if __name__ == "__main__":
    options = arguments(__doc__, "map_batches.png")
    points = np.random.default_rng(0).random((4096, POINTS))
    # Scratch for all rows at once would take 512 MiB.
    with gm.Cluster({"workers": options.workers, "memory": {"device": "32 MiB"}}):
        x = gm.to_device(points, tile=512)
        scratch = [((POINTS, POINTS), "float64")]
        gaps = gm.map_batches(closest_pair, x, scratch=scratch, out_shape=())
        np.testing.assert_allclose(gm.to_numpy(gaps), np.diff(np.sort(points)).min(axis=1))
    draw("map_batches: scratch follows the budget", gaps, {"x": x, "gaps": gaps}, options.output)
