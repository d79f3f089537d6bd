"""NumPy's functions of arrays on the devices give arrays on the devices."""

import dask.array as da
import numpy as np
import pytest
from helpers import assert_matches, held

import graphmgpu as gm
from graphmgpu.graph._mixing import is_resident
from graphmgpu.runtime.device._meta import device_meta

pytestmark = pytest.mark.filterwarnings("ignore:.*to the client")

A = np.random.default_rng(0).integers(-3, 4, (12, 12)).astype(float)

#: Each of these makes an array in host memory on its way.
CALLS = {
    "nonzero": lambda a: np.nonzero(a)[1],
    "nonzero as a method": lambda a: a.nonzero()[0],
    "flatnonzero": np.flatnonzero,
    "argwhere": np.argwhere,
    "where": lambda a: np.where(a > 0)[0],
    "isin": lambda a: np.isin(a, [1, 2]),
    "isin of two arrays": lambda a: np.isin(a, test_elements=a[0, :2]),
    "insert": lambda a: np.insert(a, 1, 7, axis=0),
    "unique": np.unique,
    "union1d": lambda a: np.union1d(a[0], A[1]),
    "ediff1d": lambda a: np.ediff1d(a[0], to_begin=1.0),
    "choose": lambda a: np.choose((a > 0).astype(int), [a, 2 * A]),
    "unravel_index": lambda a: np.unravel_index(abs(a[0]).astype(int), (2, 2))[0],
    "histogram2d": lambda a: np.histogram2d(a[0], a[1], 2, [(-3, 3)] * 2)[0],
    "histogramdd": lambda a: np.histogramdd((a[0], a[1]), 2, [(-3, 3)] * 2)[0],
    "nanquantile": lambda a: np.nanquantile(a, 0.25, axis=0),
    "nanpercentile": lambda a: np.nanpercentile(a, 25, axis=0),
    "gradient": lambda a: np.gradient(a, axis=0),
    "median": lambda a: np.median(a, axis=0),
    "quantile": lambda a: np.quantile(a, 0.25, axis=0),
    "histogram": lambda a: np.histogram(a, 4, (-3, 3))[0],
    "meshgrid": lambda a: np.meshgrid(a[0], A[1])[1],
    "fft": lambda a: np.fft.fft(a[0, :4]),
    "eye": lambda a: np.eye(3, 4, 1, like=a),
    "ones": lambda a: np.ones((2, 3), like=a),
    "full": lambda a: np.full(3, 2.5, like=a),
    "clip by keyword": lambda a: a.clip(min=A[0]),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_result_stays_on_the_devices_and_mixes_with_host_arrays(where, call):
    result, expected = CALLS[call](held(A)), CALLS[call](A)
    assert type(result) is gm.Array
    assert_matches(result.compute_chunk_sizes() + expected, expected + expected, where.cuda)


#: These compute at the call, and so they need real devices.
EAGER = "nonzero", "flatnonzero", "argwhere", "where", "uni", "unravel", "histogram", "meshgrid"


@pytest.mark.parametrize("call", [call for call in CALLS if not call.startswith(EAGER)])
def test_the_result_is_declared_to_be_on_the_devices(call):
    x = da.from_array(A, 5)
    x = gm.Array(x.dask, x.name, x.chunks, meta=device_meta(2, x.dtype))
    assert is_resident(CALLS[call](x))


@pytest.mark.parametrize("place", [held, gm.asarray])
@pytest.mark.parametrize("shape", [(12, 12), (2, 6, 12)])
def test_the_first_of_equal_entries_is_found(place, shape):
    a = np.zeros(144)
    a[[7, 12]], a[[11, 13]] = 1, -1  # the later of each pair lies in the first tile
    a = a.reshape(shape)
    x = place(da.from_array(a, 5))
    assert [int(x.argmax()), int(np.argmax(a=x)), int(np.nanargmax(x))] == [7] * 3
    assert [int(x.argmin(None)), int(np.argmin(x)), int(np.nanargmin(x))] == [11] * 3
    for options in {"keepdims": True}, {"axis": -1}:
        np.testing.assert_array_equal(x.argmax(**options), a.argmax(**options), strict=True)
