"""The CUDA backend: the only package that imports CuPy."""

from graphmgpu.backends._cuda._headers import precompile_headers
from graphmgpu.backends._cuda._subnormals import keep_subnormals

keep_subnormals()
precompile_headers()
