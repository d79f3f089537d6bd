"""G = X' X for a tall X. Each worker sums over the rows that it owns; only the sums move."""

import numpy as np
from drawing import arguments, draw

import graphmgpu as gm

if __name__ == "__main__":
    options = arguments(__doc__, "tall_product.png")
    x = np.random.default_rng(0).standard_normal((2048, 64))
    with gm.Cluster({"workers": options.workers}):
        tiles = gm.to_device(x, tile=256)
        gram = gm.matmul(tiles.T, tiles, tile=256)
        np.testing.assert_allclose(gm.to_numpy(gram), x.T @ x, atol=1e-9)
    draw("tall product: X stays", gram, {"X": tiles, "G": gram}, options.output)
