// This stands before each of the solver's sources.

#include <cupy/complex.cuh>

using Long = long long;

template <typename R> __device__ R conjugated(R x) { return x; }
template <typename R> __device__ complex<R> conjugated(complex<R> x) { return conj(x); }
template <typename R> __device__ R real_part(R x) { return x; }
template <typename R> __device__ R real_part(complex<R> x) { return x.real(); }

// An entry that another thread block may have written.
template <typename R> __device__ R fresh(const R* at) { return __ldcg(at); }
template <typename R> __device__ complex<R> fresh(const complex<R>* at) {
  return {__ldcg((const R*)at), __ldcg((const R*)at + 1)};
}

// Every lane gets the same bits.
template <typename R> __device__ R warp_sum(R x) {
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}
template <typename R> __device__ complex<R> warp_sum(complex<R> x) { return {warp_sum(x.real()), warp_sum(x.imag())}; }
