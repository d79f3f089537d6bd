// What the sparse kernels share. It is put before each .cu file of this folder.

#include <cupy/complex.cuh>

using Offset = long long;

constexpr unsigned WARP = 0xffffffff;
constexpr int HELD = 4;     // entries that a thread waits for at once
constexpr int GATED = 32;   // places in the level order that share a gate
constexpr int LONG = 1024;  // a product cuts longer rows into pieces of so many entries

__device__ inline Offset thread_number() { return Offset(blockIdx.x) * blockDim.x + threadIdx.x; }

template <typename R> __device__ R from_lane(R value, int mask) {
  return __shfl_xor_sync(WARP, value, mask);
}
template <typename R> __device__ complex<R> from_lane(complex<R> value, int mask) {
  return {from_lane(value.real(), mask), from_lane(value.imag(), mask)};
}
