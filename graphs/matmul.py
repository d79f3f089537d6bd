"""C = A B. Each tile of C is one task, which loops over the inner dimension on its owner."""

import numpy as np
from drawing import arguments, draw

import graphmgpu as gm

if __name__ == "__main__":
    options = arguments(__doc__, "matmul.png")
    a, b = np.random.default_rng(0).standard_normal((2, 512, 512))
    with gm.Cluster({"workers": options.workers}):
        a_tiles, b_tiles = gm.to_device(a, tile=256), gm.to_device(b, tile=256)
        c = gm.matmul(a_tiles, b_tiles, tile=256)
        np.testing.assert_allclose(gm.to_numpy(c), a @ b, atol=1e-10)
    draw("matmul: C stays", c, {"A": a_tiles, "B": b_tiles, "C": c}, options.output)
