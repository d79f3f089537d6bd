"""What an array shows at a prompt and in a notebook."""

import dask.array as da
import numpy as np

import graphmgpu as gm

A = np.ones((64, 32))


def test_it_says_whether_an_array_is_kept_where_and_how_large(where):
    lazy = gm.matmul(A, A.T, tile=32)
    size = "<graphmgpu.Array: 64 x 64 float64, 32.00 kiB in 4 tiles"
    assert repr(lazy) == str(lazy) == f"{size}, lazy, on the host>"
    kept = gm.wait(lazy)
    assert repr(kept) == f"{size}, kept on the host>"
    assert "4 tiles, kept on the host</p>" in kept._repr_html_()
    kept += 1
    assert "lazy" in repr(kept)
    place = "devices" if where.cuda else "host"
    assert repr(gm.wait(gm.to_device(A))).endswith(f"kept on the {place}>")
    assert "scalar float64, 8 B in 1 tile, lazy" in repr(lazy.sum())


def test_it_computes_nothing():
    def refuse(tile):
        raise AssertionError("it was computed")

    x = da.ones(6, chunks=3).map_blocks(refuse, meta=np.empty(0))
    unknown = gm.Array((y := x[x > 0]).dask, y.name, y.chunks, meta=np.empty(0))
    assert "? float64, unknown size in 2 tiles, lazy" in repr(unknown)
    assert "6 float64" in gm.asarray(x)._repr_html_()


def test_the_names_of_fields_stay_text():
    x = da.zeros(2, dtype=[("<script>", float)])
    assert "&lt;script&gt;" in gm.Array(x.dask, x.name, x.chunks, meta=x._meta)._repr_html_()
