// Running sums or products along the middle axis of a row-major array with three axes.
//
// That axis is cut into `runs` of RUN entries, and a thread takes one. A first launch finds each run's
// total, and a second goes on from the running totals `before` it.

#include <cupy/complex.cuh>

using Long = long long;

constexpr Long RUN = 32;

template <typename T>
__global__ void scan(const T* __restrict__ x, const T* before, T* __restrict__ out,
                     Long threads, Long length, Long inner, bool multiplies, bool only_totals) {
  const Long own = Long(blockIdx.x) * blockDim.x + threadIdx.x, runs = (length + RUN - 1) / RUN;
  if (own >= threads) return;
  const auto combined = [&](T a, T b) { return multiplies ? T(a * b) : T(a + b); };
  const Long run = own / inner % runs, start = (own / inner / runs * length + run * RUN) * inner + own % inner;
  const int count = min(RUN, length - run * RUN);
  T total = run && !only_totals ? combined(before[own - inner], x[start]) : x[start];
#pragma unroll 8
  for (int at = 1; at < count; ++at) {
    const T next = x[start + at * inner];
    if (!only_totals) out[start + (at - 1) * inner] = total;
    total = combined(total, next);
  }
  out[only_totals ? own : start + (count - 1) * inner] = total;
}
