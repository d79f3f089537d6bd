// Householder's QR of a tall panel in one launch, with Q^H as I - X V^H (Bischof and Van Loan, 1987).
//
// Each thread block keeps a share of the rows, and each warp some of the columns. For each column,
// the thread blocks exchange its inner products with all columns through global memory. So they must
// all be resident at once, which a cooperative launch guarantees.
//
// A finished column is replaced by conj(tau) v. The later reflectors act on it as on any other
// column, and that makes it a column of X.

constexpr int WARPS = 16;

extern __shared__ double2 dynamic[];

template <typename T>
struct Reflector {
  T tau, scale, beta;  // below its 1, v is `scale` times the column

  // From the entry on the diagonal, and the sum of the squares below it. If those are `negligible`
  // they are dropped, so none of them underflows.
  template <typename Real>
  __device__ static Reflector of(T alpha, Real below, Real negligible) {
    if (!(below > negligible)) return {T(0), T(0), alpha};
    const Real beta = -copysign(sqrt(below + real_part(conjugated(alpha) * alpha)), real_part(alpha));
    return {(beta - alpha) / beta, Real(1) / (alpha - beta), beta};
  }
  // Of v, so many rows below the diagonal.
  __device__ T entry(int below, T of_column) const { return below > 0 ? scale * of_column : T(!below); }
};

// From -1 to 1.
__device__ inline float noise(unsigned x) {
  x *= 0x9E3779B9, x ^= x >> 15, x *= 0x85EBCA6B, x ^= x >> 13;
  return int(x * 0xC2B2AE35) * 0x1p-31f;
}

__device__ inline void wait_for_all_blocks(int* arrivals, int round) {
  __syncthreads();
  if (!threadIdx.x) {
    __threadfence();
    atomicAdd(arrivals, 1);
    while (*(volatile int*)arrivals < (round + 1) * gridDim.x) __nanosleep(10);
    __threadfence();
  }
  __syncthreads();
}

// The panel becomes X. It and `v` are column-major, with one `pitch`. `stored` is row-major, and gets R
// and the reflectors as LAPACK keeps them. A thread block has `share` rows, in shared memory if they
// are `cached`. `mail` has two tables with a row for each thread block, and one for the diagonal's row.
// `arrivals` starts as zero.
template <typename T, typename Real, int WIDTH>
__global__ void __launch_bounds__(32 * WARPS)
panel_qr(T* panel, T* v, Long pitch, T* stored, Long stored_pitch, T* taus, int height, int share,
         bool cached, Real epsilon, T* mail, int* arrivals) {
  constexpr int OWN = (WIDTH + WARPS - 1) / WARPS, PARTS = 32 * WARPS / WIDTH;
  __shared__ __align__(16) char memory[sizeof(T[PARTS + 1][WIDTH])];
  const auto sums = reinterpret_cast<T(*)[WIDTH]>(memory);  // the last row is the diagonal's
  const int lane = threadIdx.x % 32, left = threadIdx.x / 32 * OWN;
  const int first = blockIdx.x * share, rows = left < WIDTH ? min(share, height - first) : 0;
  panel += first, v += first, stored += first * stored_pitch;
  T* const work = cached ? reinterpret_cast<T*>(dynamic) : panel;
  const Long stride = cached ? share : pitch;
  T* const own = work + left * stride;

  // If a panel's rows are equal, so are those of its rounding errors and of all later reflectors, and
  // errors add up in one direction. Noise as small as a rounding error prevents that.
  for (int i = lane; i < rows; i += 32)
    for (int k = 0; k < OWN; ++k) {
      const T x = panel[(left + k) * pitch + i];
      own[k * stride + i] = x + x * (epsilon * noise((first + i) * WIDTH + left + k));
    }
  __syncthreads();

  for (int j = 0; j < WIDTH; ++j) {
    T* const column = work + j * stride;
    T* const table = mail + j % 2 * (gridDim.x + 1) * WIDTH;  // a block is at most one column ahead
    T x[OWN] = {};
    for (int i = lane; i < rows; i += 32) {
      const T factor = first + i > j ? conjugated(column[i]) : T(0);
#pragma unroll
      for (int k = 0; k < OWN; ++k) x[k] += factor * own[k * stride + i];
    }
#pragma unroll
    for (int k = 0; k < OWN; ++k) {
      const T sum = warp_sum(x[k]);
      if (!lane && rows) table[blockIdx.x * WIDTH + left + k] = sum;
    }
    if (!blockIdx.x && threadIdx.x < WIDTH)
      table[gridDim.x * WIDTH + threadIdx.x] = j < height ? work[threadIdx.x * stride + j] : T(0);
    wait_for_all_blocks(arrivals, j);

    const int c = threadIdx.x % WIDTH, part = threadIdx.x / WIDTH;
    const T on_top = part ? T(0) : fresh(table + gridDim.x * WIDTH + c);
    T sum = 0;
#pragma unroll 8
    for (int block = part; block < gridDim.x; block += PARTS) sum += fresh(table + block * WIDTH + c);
    sums[part][c] = sum;
    if (!part) sums[PARTS][c] = on_top;
    __syncthreads();
    if (!part) {
      for (int other = 1; other < PARTS; ++other) sum += sums[other][c];
      sums[0][c] = sum;
    }
    __syncthreads();

    const Real negligible = epsilon * epsilon * epsilon * epsilon;
    const auto h = Reflector<T>::of(sums[PARTS][j], real_part(sums[0][j]), negligible);
#pragma unroll
    for (int k = 0; k < OWN && rows; ++k)
      x[k] = conjugated(h.tau) * (sums[PARTS][left + k] + conjugated(h.scale) * sums[0][left + k]);
    for (int i = lane; i < rows; i += 32) {
      const T entry = h.entry(first + i - j, column[i]);
      T changed[OWN];
#pragma unroll
      for (int k = 0; k < OWN; ++k) changed[k] = own[k * stride + i] - entry * x[k];
#pragma unroll
      for (int k = 0; k < OWN; ++k)
        if (left + k != j) own[k * stride + i] = changed[k];
    }
    __syncthreads();

    for (int i = threadIdx.x; i < min(share, height - first); i += blockDim.x) {
      const int below = first + i - j;
      const T entry = h.entry(below, column[i]);
      stored[i * stored_pitch + j] = below < 0 ? column[i] : below ? entry : h.beta;
      v[j * pitch + i] = entry, column[i] = conjugated(h.tau) * entry;
      if (!below) taus[j] = h.tau;
    }
    __syncthreads();
  }

  for (int i = lane; i < rows && cached; i += 32)
    for (int k = 0; k < OWN; ++k) panel[(left + k) * pitch + i] = own[k * stride + i];
}
