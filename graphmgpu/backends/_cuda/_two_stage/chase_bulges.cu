// Reduces a Hermitian band matrix to a real tridiagonal one, in one launch (Lang, 1993).
//
// Sweep s clears column s with a Householder reflector. That fills the block below it with a bulge,
// whose first column the next reflector clears, and so on to the end of the band. Each such step
// changes one block on the diagonal and the block to the left of it, which it holds in registers.
//
// A sweep may take step k once the sweep before has finished step k + 1. Thread blocks take the
// sweeps in order, so each waits only for one that is running, and they need not all be resident.

constexpr int PARTS = 4;  // threads that share a row of a block
constexpr int FINISHED = 1 << 30;

// The real part of x^H y. Every warp computes it for itself, to the same bits.
template <int WIDTH, typename T>
__device__ auto dot(const T* x, const T* y) {
  decltype(real_part(T())) sum = 0;
  for (int i = threadIdx.x % 32; i < WIDTH; i += 32) sum += real_part(conjugated(x[i]) * y[i]);
  return warp_sum(sum);
}

template <typename T, int WIDTH>
struct Shared {
  T tile[WIDTH][WIDTH + 1];  // through it, a thread reads a column; the padding spreads the banks
  T sums[2][PARTS][WIDTH], totals[2][WIDTH], cleared[WIDTH], v[WIDTH];
  int sweep;

  __device__ T total(int which, int row) const {
    T sum = sums[which][0][row];
    for (int part = 1; part < PARTS; ++part) sum += sums[which][part][row];
    return sum;
  }
};

// Each column of `band` has 2 WIDTH entries, from the diagonal down. Row s of `reflectors` gets those
// of sweep s in the columns that they act on, each with its tau in place of its first entry, 1.
// A column whose squares add up to `negligible` or less is dropped, so none of them underflows.
// `counts` starts as zeros. It has the sweeps that are taken, and then the steps that each has made.
template <typename T, typename Real, int WIDTH>
__global__ void __launch_bounds__(PARTS * WIDTH, 2)
chase_bulges(T* band, T* reflectors, Long pitch, int n, Real negligible, int* counts) {
  constexpr int SHARE = WIDTH / PARTS, SKEW = 2 * WIDTH - 1;  // entry (i, j) is at i + j SKEW
  __shared__ __align__(16) char memory[sizeof(Shared<T, WIDTH>)];
  auto& shared = *reinterpret_cast<Shared<T, WIDTH>*>(memory);
  const int row = threadIdx.x % WIDTH, part = threadIdx.x / WIDTH, first = part * SHARE;
  const T* const v = shared.v;
  volatile int* const steps = counts + 1;

  while (true) {
    if (!threadIdx.x) shared.sweep = atomicAdd(counts, 1);
    __syncthreads();
    const int sweep = shared.sweep;
    if (sweep >= n - 1) return;
    T tau = 0;
    for (int step = 0, top = sweep + 1; top < n; ++step, top += WIDTH) {
      if (!threadIdx.x && sweep) {
        while (steps[sweep - 1] < step + 2) __nanosleep(20);
        __threadfence();
      }
      __syncthreads();

      // In the first step, the block to the left is only the column that the sweep clears.
      const int columns = top + row >= n ? 0 : step ? WIDTH : 1, to_diagonal = columns ? row + 1 : 0;
      T* const left = band + top + row + Long(first + (step ? top - WIDTH : sweep)) * SKEW;
      T* const diagonal = band + top + row + Long(first + top) * SKEW;
      T x[SHARE], d[SHARE], sum = 0;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) {
        x[i] = first + i < columns ? fresh(left + i * SKEW) : T(0);
        d[i] = first + i < to_diagonal ? fresh(diagonal + i * SKEW) : T(0);
      }
#pragma unroll
      for (int i = 0; i < SHARE; ++i) {
        if (step) sum += x[i] * v[first + i];
        shared.tile[row][first + i] = d[i];
      }
      shared.sums[0][part][row] = sum;
      __syncthreads();

      // The last step's reflector makes the bulge, and the diagonal block gets its upper half.
      sum = tau * shared.total(0, row);
#pragma unroll
      for (int i = 0; i < SHARE; ++i) {
        if (step) x[i] -= sum * conjugated(v[first + i]);
        if (first + i > row) d[i] = conjugated(shared.tile[first + i][row]);
        if (first + i == row) d[i] = real_part(d[i]);
      }
      if (!part) shared.cleared[row] = x[0];
      __syncthreads();

      // H = I - tau v v^H, where H^H takes the first column to a real beta and zeros.
      const T alpha = shared.cleared[0];
      const Real squares = dot<WIDTH>(shared.cleared, shared.cleared);
      const Real beta = squares > negligible ? -copysign(sqrt(squares), real_part(alpha)) : 0;
      tau = beta ? (beta - alpha) / beta : T(0);
      const T own = !row ? T(1) : beta ? shared.cleared[row] / (alpha - beta) : T(0);
      if (!part) shared.v[row] = own;
      if (!part && columns) reflectors[sweep * pitch + top + row] = row ? own : tau;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) shared.tile[row][first + i] = conjugated(own) * x[i];
      __syncthreads();

      // The totals are v^H X and D v.
      T of_column = 0, of_row = 0;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) of_column += shared.tile[first + i][row], of_row += d[i] * v[first + i];
      shared.sums[0][part][row] = of_column, shared.sums[1][part][row] = of_row;
      __syncthreads();
      if (part < 2) shared.totals[part][row] = shared.total(part, row);
      __syncthreads();

      // X becomes H^H X, and D becomes H^H D H, which is D - u v^H - v u^H.
      const Real shift = real_part(tau * conjugated(tau)) * dot<WIDTH>(v, shared.totals[1]) / 2;
      const auto u = [&](int at) { return tau * shared.totals[1][at] - shift * v[at]; };
      const T own_u = u(row), scale = conjugated(tau) * own;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) {
        const int column = first + i;
        if (column < columns) left[i * SKEW] = column ? x[i] - scale * shared.totals[0][column] : T(row ? 0 : beta);
        if (column < to_diagonal) diagonal[i * SKEW] = d[i] - (own_u * conjugated(v[column]) + own * conjugated(u(column)));
      }
      __syncthreads();
      if (!threadIdx.x) {
        __threadfence();
        steps[sweep] = top + WIDTH < n ? step + 1 : FINISHED;
      }
    }
  }
}
