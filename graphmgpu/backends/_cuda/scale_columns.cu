// Multiplies the columns of a stack of matrices by powers of two, so that cuBLAS and cuSOLVER see
// no number whose square or reciprocal leaves the range. No entry loses a bit by that.
//
// The threads of a block that have the same y share a column. Strides count elements, and
// `exponents` has one entry for each column of each matrix.

#include <cupy/complex.cuh>

// Which entries of a column count. `Part` in _kernels.py has the same order.
constexpr int WHOLE = 0, UPPER = 1, LOWER = 2, DIAGONAL = 3;
constexpr int THREADS = 256;
constexpr int NONE = 1 << 20;  // beyond any exponent

template <typename R>
struct Number {
  // The exponents of the largest and the smallest normal number.
  static constexpr int MOST = sizeof(R) == 4 ? 127 : 1023, LEAST = 1 - MOST;
  static __device__ R size(R x) { return fabs(x); }
  static __device__ R scaled(R x, int exponent) { return ldexp(x, exponent); }
  static __device__ void widen(R x, int& low, int& high) {
    if (x == 0 || !isfinite(x)) return;
    const int exponent = ilogb(x);
    low = min(low, exponent), high = max(high, exponent);
  }
};

template <typename R>
struct Number<complex<R>> {
  using T = complex<R>;
  static constexpr int MOST = Number<R>::MOST, LEAST = Number<R>::LEAST;
  static __device__ T scaled(T x, int exponent) {
    return T(ldexp(x.real(), exponent), ldexp(x.imag(), exponent));
  }
  static __device__ R size(T x) { return fmax(fabs(x.real()), fabs(x.imag())); }
  static __device__ void widen(T x, int& low, int& high) {
    Number<R>::widen(x.real(), low, high);
    Number<R>::widen(x.imag(), low, high);
  }
};

__device__ inline int first_row(int part, int j) { return part == LOWER || part == DIAGONAL ? j : 0; }
__device__ inline int end_row(int part, int j, int rows) {
  return part == UPPER || part == DIAGONAL ? min(j + 1, rows) : rows;
}

// The exponent is 0 for a column of moderate entries. Otherwise:
//   WHOLE centres the column's entries on 1, since any of them may become a pivot of LU;
//   UPPER and LOWER make the diagonal entry moderate, and read no more if it is so already;
//   DIAGONAL brings the diagonal entry near 1 if its row is scaled as well, as for Cholesky.
// `has_nan` may be null. If not, it is set for each matrix that has a NaN.
template <typename T>
__global__ void find_exponents(const T* __restrict__ a, long long a_matrix, long long a_row,
                               long long a_column, int* __restrict__ exponents, long long count,
                               int rows, int columns, int part, bool* __restrict__ has_nan) {
  using N = Number<T>;
  constexpr int MODERATE = N::MOST / 4;
  constexpr int HIGHEST = N::MOST / 2 - 16;  // whose square stays finite as elimination goes on
  __shared__ int lows[THREADS], highs[THREADS];
  const int own = threadIdx.y;
  const long long at = (long long)blockIdx.x * blockDim.y + own, matrix = at / columns;
  const int j = at % columns;
  const bool inside = matrix < count;
  const T* column = a + matrix * a_matrix + j * a_column;
  if (threadIdx.x == 0) lows[own] = NONE, highs[own] = -NONE;
  __syncthreads();

  int exponent = 0;
  if (inside && part != WHOLE) {
    const auto size = N::size(column[j * a_row]);
    const int found = size == 0 || !isfinite(size) ? 0 : ilogb(size);
    exponent = min(max(found, -MODERATE), +MODERATE) - found;
    if (exponent && part == DIAGONAL) exponent = -found / 2;
  }
  if (inside && (part == WHOLE || exponent)) {
    int low = NONE, high = -NONE;
    bool nan_found = false;
    const int end = end_row(part, j, rows);
#pragma unroll 4
    for (int i = first_row(part, j) + threadIdx.x; i < end; i += blockDim.x) {
      const T entry = column[i * a_row];
      N::widen(entry, low, high);
      nan_found |= !(entry == entry);
    }
    if (has_nan && nan_found) has_nan[matrix] = true;
    atomicMin(lows + own, low);
    atomicMax(highs + own, high);
  }
  __syncthreads();

  if (!inside || threadIdx.x) return;
  const int low = lows[own], high = highs[own];
  if (part == WHOLE && (low < -MODERATE || high > MODERATE))
    exponent = min(-(low + high) / 2, HIGHEST - high);
  exponents[at] = max(min(exponent, N::MOST - high), min(0, N::LEAST - low));
}

// Multiplies by 2 to the exponents, or with a `sign` of -1 divides.
template <typename T>
__global__ void scale_columns(T* __restrict__ a, long long a_matrix, long long a_row,
                              long long a_column, const int* __restrict__ exponents,
                              long long count, int rows, int columns, int part, int sign) {
  const long long at = (long long)blockIdx.x * blockDim.y + threadIdx.y;
  if (at >= count * columns || !exponents[at]) return;
  const int j = at % columns, exponent = sign * exponents[at], end = end_row(part, j, rows);
  T* column = a + at / columns * a_matrix + j * a_column;
  for (int i = first_row(part, j) + threadIdx.x; i < end; i += blockDim.x)
    column[i * a_row] = Number<T>::scaled(column[i * a_row], exponent);
}
