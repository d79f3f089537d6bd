"""L X = B. A block row sums its early steps while the row before it is still being solved."""

import numpy as np
from drawing import arguments, draw

import graphmgpu as gm

if __name__ == "__main__":
    options = arguments(__doc__, "solve_triangular.png")
    rng = np.random.default_rng(0)
    lower = np.tril(rng.random((1024, 1024))) / 1024 + np.eye(1024)
    b = rng.standard_normal((1024, 512))
    with gm.Cluster({"workers": options.workers}):
        l_tiles, b_tiles = gm.to_device(lower, tile=256), gm.to_device(b, tile=256)
        x = gm.solve_triangular(l_tiles, b_tiles, lower=True, tile=256)
        np.testing.assert_allclose(lower @ gm.to_numpy(x), b, atol=1e-12)
    draw("solve_triangular: X stays", x, {"X": x}, options.output)
