// Solves a stack of small systems by LU with partial pivoting, and estimates their condition
// numbers. A block is one warp and has one matrix, which it reads once. Lane i has row i, and entry
// i of each vector. Strides count elements, and the solutions are row-major.

#include <cupy/complex.cuh>

constexpr int ORDER = 32;
constexpr int GROWTH = 1024;
constexpr unsigned WARP = 0xffffffffu;

// The smallest normal number, the largest number, and the distance from 1 to the next.
template <typename R> constexpr R TINY = R(sizeof(R) == 4 ? 0x1p-126 : 0x1p-1022);
template <typename R> constexpr R MAX = R(sizeof(R) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023);
template <typename R> constexpr R EPS = R(sizeof(R) == 4 ? 0x1p-23 : 0x1p-52);

template <typename R>
struct Number {
  using Real = R;
  static __device__ R conjugate(R x) { return x; }
  static __device__ R modulus(R x) { return fabs(x); }
  static __device__ R weight(R x) { return fabs(x); }
  static __device__ R quotient(R x, R y) { return x / y; }
  static __device__ R of_lane(R x, int lane) { return __shfl_sync(WARP, x, lane); }
};

template <typename R>
struct Number<complex<R>> {
  using Real = R;
  using T = complex<R>;
  static __device__ T conjugate(T x) { return T(x.real(), -x.imag()); }
  static __device__ R modulus(T x) { return hypot(x.real(), x.imag()); }
  static __device__ R weight(T x) { return fabs(x.real()) + fabs(x.imag()); }  // as LAPACK's pivots
  // The operator multiplies by the reciprocal of the weight, which a subnormal does not have.
  static __device__ T quotient(T x, T y) {
    if (weight(y) < TINY<R>) x = x * (1 / EPS<R>), y = y * (1 / EPS<R>);
    return x / y;
  }
  static __device__ T of_lane(T x, int lane) {
    return T(__shfl_sync(WARP, x.real(), lane), __shfl_sync(WARP, x.imag(), lane));
  }
};

// The largest of the lanes' values. A NaN counts as infinite, so that all lanes agree.
template <typename R>
__device__ R largest(R& own) {
  if (own != own) own = R(__int_as_float(0x7f800000));
  R most = own;
  for (int step = ORDER / 2; step; step /= 2) {
    const R other = __shfl_xor_sync(WARP, most, step);
    most = other > most ? other : most;
  }
  return most;
}

// inv(U) inv(L) x, or with ADJOINT the same for the conjugate transpose of L U.
template <bool ADJOINT, typename T>
__device__ T substituted(const T (*lu)[ORDER + 1], int n, int lane, T x) {
  const auto entry = [&](int k) {
    return ADJOINT ? Number<T>::conjugate(lu[k][lane]) : lu[lane][k];
  };
  for (int k = 0; k < n; ++k) {
    if (ADJOINT && lane == k) x = Number<T>::quotient(x, entry(k));
    const T known = Number<T>::of_lane(x, k);
    if (k < lane && lane < n) x = x - entry(k) * known;
  }
  for (int k = n - 1; k >= 0; --k) {
    if (!ADJOINT && lane == k) x = Number<T>::quotient(x, entry(k));
    const T known = Number<T>::of_lane(x, k);
    if (lane < k) x = x - entry(k) * known;
  }
  return x;
}

template <typename T>
__global__ void small_solve(const T* __restrict__ a, long long a_matrix, long long a_row,
                            long long a_column, const T* __restrict__ b, long long b_matrix,
                            long long b_row, long long b_column, T* __restrict__ x,
                            int* __restrict__ singular, double* __restrict__ rcond, int n,
                            int width) {
  using N = Number<T>;
  using R = typename N::Real;
  // The extra column puts the entries of a column in different banks.
  __shared__ __align__(16) unsigned char memory[ORDER * (ORDER + 1) * sizeof(T)];
  T (*lu)[ORDER + 1] = reinterpret_cast<T (*)[ORDER + 1]>(memory);
  const long long matrix = blockIdx.x;
  const int lane = threadIdx.x;
  const bool inside = lane < n;

  R column_largest = 0, column_sum = 0;
  bool has_nan = false;
  if (inside) {
#pragma unroll 8
    for (int i = 0; i < n; ++i) {
      const T entry = a[matrix * a_matrix + i * a_row + lane * a_column];
      lu[i][lane] = entry;
      column_largest = fmax(column_largest, N::weight(entry));
      has_nan |= !(entry == entry);
    }
  }
  // A NaN spoils the whole solution, and is no reason for an error.
  if (__any_sync(WARP, has_nan) && inside)
    for (int i = 0; i < n; ++i) lu[i][lane] = T(R(__int_as_float(0x7fc00000)));
  // A system near an end of the range is scaled as by `_in_range` in kernels/_small_systems.py.
  R matrix_largest = largest(column_largest), scale = 1;
  if (matrix_largest < TINY<R> / (EPS<R> * EPS<R>)) scale = 1 / (EPS<R> * EPS<R> * EPS<R>);
  if (matrix_largest > MAX<R> / GROWTH) scale = R(1) / GROWTH;
  if (scale != 1) {
    column_largest = 0;
    for (int i = 0; inside && i < n; ++i) {
      lu[i][lane] = lu[i][lane] * scale;
      column_largest = fmax(column_largest, N::weight(lu[i][lane]));
    }
    matrix_largest = largest(column_largest);
  }
  // The estimate's vectors have the root of the matrix's size, so that neither they nor their
  // solutions leave the range. The norm is divided by it.
  const R root = sqrt(matrix_largest), per_root = 1 / root;
  if (inside)
    for (int i = 0; i < n; ++i) column_sum += N::modulus(lu[i][lane]) * per_root;
  const R norm = largest(column_sum);
  __syncwarp();

  int origin = lane, first_zero = 0;  // the row of `a` that this row was
  for (int k = 0; k < n; ++k) {
    R weight = k <= lane && inside ? N::weight(lu[lane][k]) : R(-1);
    const R most = largest(weight);
    const int pivot = __ffs(__ballot_sync(WARP, weight == most)) - 1;
    if (most == 0) {
      if (!first_zero) first_zero = k + 1;
      continue;
    }
    origin = __shfl_sync(WARP, origin, lane == k ? pivot : lane == pivot ? k : lane);
    __syncwarp();
    if (inside) {
      const T displaced = lu[k][lane];
      lu[k][lane] = lu[pivot][lane];
      lu[pivot][lane] = displaced;
    }
    __syncwarp();
    if (k < lane && inside) {
      const T factor = N::quotient(lu[lane][k], lu[k][k]);
      lu[lane][k] = factor;
#pragma unroll 4
      for (int j = k + 1; j < n; ++j) lu[lane][j] = lu[lane][j] - factor * lu[k][j];
    }
    __syncwarp();
  }

  for (int j = 0; j < width; ++j) {
    T given = inside ? b[matrix * b_matrix + origin * b_row + j * b_column] : T(R(0));
    if (scale != 1) given = given * scale;
    const T solution = substituted<false>(lu, n, lane, given);
    if (inside) x[(matrix * n + lane) * width + j] = solution;
  }

  // One step of Hager's method, from the vector that `_rcond` in kernels/_small_systems.py takes.
  const T y = substituted<false>(lu, n, lane, T(R(1 - origin % 2 * 2) * (1 + R(origin) / R(n)) * root));
  const R size = N::modulus(y);
  const T z = substituted<true>(lu, n, lane, size == 0 ? T(root) : y / size * root);
  R own = inside ? N::modulus(z) : R(0);
  const R inverse_norm = largest(own);
  if (lane == 0) {
    singular[matrix] = first_zero;
    rcond[matrix] = isinf(norm) ? 1.0 : isinf(inverse_norm) ? 0.0 : 1.0 / norm / inverse_norm;
  }
}
