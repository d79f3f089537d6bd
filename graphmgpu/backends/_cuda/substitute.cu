// Forward substitution with a small lower triangle and many right-hand sides: x <- inv(a) x.
//
// A thread block keeps COLUMNS right-hand sides in registers, in bands of BAND rows that are dealt
// to its warps in turn. In each step one warp substitutes in its band, a column to a lane, and
// publishes the result; all warps then subtract its product from their later bands. Nothing is
// inverted but single diagonal entries, so the backward error is that of ordinary substitution.
// If a diagonal entry's reciprocal is not a normal number, the block divides instead.
//
// Strides count elements and may be negative: an upper triangle is a lower one read backwards.
// Entries above the diagonal are never read, and with `unit` the diagonal is not used.

constexpr int BAND = 16;
constexpr int COLUMNS = 32;
constexpr int WARPS = 8;
constexpr int ROUNDS = 2;  // bands per warp
constexpr int BANDS = WARPS * ROUNDS;
constexpr int THREADS = 32 * WARPS;
constexpr int PITCH = COLUMNS + 4;  // spreads the reads of `multiply` over all banks
static_assert(THREADS == BAND * BAND && THREADS == BAND * BANDS, "one thread to an entry");

// A band is spread over a warp as tensor cores want it. With g = lane / 4 and t = lane % 4,
// band[n][e] is the entry in row g + 8 (e / 2) and column 8 n + 2 t + e % 2.
template <typename T> using Band = T[COLUMNS / 8][4];
// Of a BAND by BAND block of the triangle, factor[k][e] is row g + 8 e and column 4 k + t.
template <typename T> using Factor = T[BAND / 4][2];

// band += factor * known, on ordinary arithmetic units.
template <typename T>
__device__ __forceinline__ void multiply(Band<T>& band, const Factor<T>& factor,
                                         const T (*known)[PITCH], int g, int t) {
#pragma unroll
  for (int k = 0; k < BAND; ++k) {
    const T upper = __shfl_sync(~0u, factor[k / 4][0], 4 * g + k % 4);
    const T lower = __shfl_sync(~0u, factor[k / 4][1], 4 * g + k % 4);
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; ++n)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        band[n][e] += (e / 2 ? lower : upper) * known[k][8 * n + 2 * t + e % 2];
  }
}

#if __CUDA_ARCH__ >= 900
// The same on tensor cores, whose float64 arithmetic has full precision.
template <>
__device__ __forceinline__ void multiply<double>(Band<double>& band, const Factor<double>& factor,
                                                 const double (*known)[PITCH], int g, int t) {
#pragma unroll
  for (int k = 0; k < BAND / 4; ++k)
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; ++n)
      asm volatile(
          "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
          "{%0,%1,%2,%3};"
          : "+d"(band[n][0]), "+d"(band[n][1]), "+d"(band[n][2]), "+d"(band[n][3])
          : "d"(factor[k][0]), "d"(factor[k][1]), "d"(known[4 * k + t][8 * n + g]));
}
#endif

// known = -inv(triangle) * band, by one warp.
template <typename T>
__device__ __forceinline__ void solve_band(Band<T>& band, const T (*triangle)[BAND],
                                           T (*known)[PITCH], int lane, bool divides) {
#pragma unroll
  for (int n = 0; n < COLUMNS / 8; ++n)
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      known[lane / 4 + 8 * (e / 2)][8 * n + 2 * (lane % 4) + e % 2] = band[n][e];
      band[n][e] = 0;  // tells the compiler that these registers are free
    }
  __syncwarp();
  if (divides) {
#pragma unroll 1
    for (int j = 0; j < BAND; ++j) {
      const T entry = known[j][lane] /= triangle[j][j];
#pragma unroll 1
      for (int i = j + 1; i < BAND; ++i) known[i][lane] += triangle[i][j] * entry;
    }
    return;
  }
  T column[BAND];
#pragma unroll
  for (int i = 0; i < BAND; ++i) column[i] = known[i][lane];
#pragma unroll
  for (int j = 0; j < BAND; ++j) {
    column[j] *= triangle[j][j];
#pragma unroll
    for (int i = j + 1; i < BAND; ++i) column[i] += triangle[i][j] * column[j];
  }
#pragma unroll
  for (int i = 0; i < BAND; ++i) known[i][lane] = column[i];
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 2)
substitute(const T* __restrict__ a, long long a_row, long long a_col,
           T* __restrict__ x, long long x_row, long long x_col,
           int order, int width, int unit) {
  __shared__ __align__(16) T diagonal[BANDS][BAND][BAND];  // -1 / entry on the diagonal itself
  __shared__ __align__(16) T known[2][BAND][PITCH];        // minus the last two solved bands

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  x += blockIdx.x * x_col * COLUMNS;
  width -= blockIdx.x * COLUMNS;

  // Past the edges, loads repeat the last row or column, whose results are never stored. With
  // branches instead, each load would wait for the one before.
  const int last = order - 1;
  auto row_of = [&](int round, int e) {
    return min((round * WARPS + warp) * BAND + g + 8 * e, last);
  };

  const int high = threadIdx.x / BAND, low = threadIdx.x % BAND;
  T entries[BANDS];
#pragma unroll
  for (int band = 0; band < BANDS; ++band) {
    const int i = min(band * BAND + high, last);
    entries[band] = a[i * a_row + min(band * BAND + low, i) * a_col];
  }
  const T pivot = a[min(int(threadIdx.x), last) * (a_row + a_col)];

  Band<T> bands[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; ++n)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        bands[round][n][e] =
            x[row_of(round, e / 2) * x_row + min(8 * n + 2 * t + e % 2, width - 1) * x_col];

  if (low < high) {
#pragma unroll
    for (int band = 0; band < BANDS; ++band) diagonal[band][high][low] = entries[band];
  }
  diagonal[high][low][low] = unit ? T(-1) : T(-1) / pivot;
  constexpr T TINY = T(sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022);
  const bool divides = __syncthreads_or(!unit && (fabs(pivot) < TINY || fabs(pivot) > 1 / TINY));
  if (divides) {
    diagonal[high][low][low] = -pivot;
    __syncthreads();
  }

#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll 1
    for (int step = round * WARPS; step < (round + 1) * WARPS && step * BAND < order; ++step) {
      T(*published)[PITCH] = known[step % 2];
      auto pending = [&](int later) {
        const int band = later * WARPS + warp;
        return band > step && band * BAND < order;
      };
      Factor<T> factors[ROUNDS] = {};
      auto fetch = [&](int later) {
        if (!pending(later)) return;
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const T* entry = a + row_of(later, e) * a_row + (step * BAND + t) * a_col;
#pragma unroll
          for (int k = 0; k < BAND / 4; ++k, entry += 4 * a_col) factors[later][k][e] = *entry;
        }
      };

      // Everything waits for the warp that substitutes, so it fetches only after the barrier.
      const bool substitutes = warp == step % WARPS;
      if (substitutes) {
        solve_band<T>(bands[round], diagonal[step], published, lane, divides);
      } else {
#pragma unroll
        for (int later = round; later < ROUNDS; ++later) fetch(later);
      }
      __syncthreads();
#pragma unroll
      for (int later = round; later < ROUNDS; ++later) {
        if (substitutes) fetch(later);
        if (pending(later)) multiply<T>(bands[later], factors[later], published, g, t);
      }
      if (substitutes && lane < width) {
        T* entry = x + step * BAND * x_row + lane * x_col;
        const int rows = min(BAND, order - step * BAND);
        for (int i = 0; i < rows; ++i, entry += x_row) *entry = -published[i][lane];
      }
    }
  }
}
