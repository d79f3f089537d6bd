"""L x = b for a vector. Every step runs where its tile of L is; only pieces of x move."""

import numpy as np
from drawing import arguments, draw

import graphmgpu as gm

if __name__ == "__main__":
    options = arguments(__doc__, "narrow_solve.png")
    rng = np.random.default_rng(0)
    lower = np.tril(rng.random((1024, 1024))) / 1024 + np.eye(1024)
    b = rng.standard_normal(1024)
    with gm.Cluster({"workers": options.workers}):
        l_tiles = gm.to_device(lower, tile=256)
        x = gm.solve_triangular(l_tiles, b, lower=True, tile=256)
        np.testing.assert_allclose(lower @ gm.to_numpy(x), b, atol=1e-12)
    draw("narrow solve: L stays", x, {"x": x}, options.output)
