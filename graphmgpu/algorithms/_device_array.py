"""The type of results that have CuPy tiles."""

from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.runtime._tasks import to_host


class DeviceArray(da.Array):
    """A dask array that can be written to files. zarr and h5py refuse CuPy tiles, so these are
    first copied to the host. Slicing and arithmetic give plain dask arrays.
    """

    __slots__ = ()

    def _on_host(self) -> Any:
        return self.map_blocks(to_host, meta=np.empty((0,) * self.ndim, self.dtype))

    def to_zarr(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_host().to_zarr(*args, **kwargs)

    def to_hdf5(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_host().to_hdf5(*args, **kwargs)

    def _rebuild(self, *args: Any, **kwargs: Any) -> "DeviceArray":
        """Keep this type through `persist`."""
        array = super()._rebuild(*args, **kwargs)
        return DeviceArray(array.dask, array.name, array.chunks, meta=array._meta)
