// LU with partial pivoting of a tall panel of a row-major matrix, in one launch.
//
// Each thread owns one row, and holds a strip of 32 of its columns in registers. For each column,
// the thread blocks tell each other their best candidate through global memory, and then fetch the
// winner's strip. So they must all be resident at once, which a cooperative launch guarantees.
// After a strip, each warp updates the rest of its rows, with a column for each lane.
//
// No row moves while the panel is factored. Its thread only follows the place that LAPACK's swaps
// would give it, and `swap_rows` then moves whole rows of the matrix.

using Long = long long;
using Word = unsigned long long;

constexpr int STRIP = 32, WIDTH = 128;  // a panel has at most WIDTH columns
constexpr int MOST_WARPS = 8, SWAPPING_WARPS = 16;
constexpr unsigned ALL = ~0u, NOWHERE = (1 << 24) - 1;

template <typename Real, int PARTS>
struct alignas(PARTS * sizeof(Real)) Number {
  Real part[PARTS];

  // |re| + |im|, by which LAPACK compares pivots.
  __device__ Real size() const { return PARTS == 1 ? fabs(part[0]) : fabs(part[0]) + fabs(part[PARTS - 1]); }

  // This number less x y.
  __device__ Number less(Number x, Number y) const {
    if constexpr (PARTS == 1) return {fma(-x.part[0], y.part[0], part[0])};
    else return {fma(x.part[1], y.part[1], fma(-x.part[0], y.part[0], part[0])),
                 fma(-x.part[1], y.part[0], fma(-x.part[0], y.part[1], part[1]))};
  }

  // This number over a pivot, which is no smaller. A pivot of zero leaves it as it is.
  __device__ Number over(Number pivot) const {
    const Real size = pivot.size();
    if (size == 0) return *this;
    if constexpr (PARTS == 1) return {part[0] / pivot.part[0]};
    else {  // Smith's formula, at a scale at which nothing in it overflows or is subnormal
      const Real scale = size > Real(0x1p60) ? Real(0x1p-60) : size < Real(0x1p-60) ? Real(0x1p60) : 1;
      const bool turned = fabs(pivot.part[1]) > fabs(pivot.part[0]);  // both are then divided by i
      const Real a = scale * (turned ? part[1] : part[0]), b = scale * (turned ? -part[0] : part[1]);
      const Real c = scale * (turned ? pivot.part[1] : pivot.part[0]);
      const Real d = scale * (turned ? -pivot.part[0] : pivot.part[1]);
      const Real ratio = d / c, divisor = fma(d, ratio, c);
      return {fma(b, ratio, a) / divisor, fma(-a, ratio, b) / divisor};
    }
  }
};

// A row that could be the pivot. The bits of its size order it, so NaN is the largest.
struct Candidate {
  unsigned high, low, place, row;

  __device__ static Candidate none() { return {0, 0, NOWHERE, NOWHERE}; }
  __device__ static Candidate of(float size, unsigned place, unsigned row) {
    return {__float_as_uint(size) << 1, 0, place, row};
  }
  __device__ static Candidate of(double size, unsigned place, unsigned row) {
    return {unsigned(__double2hiint(size)) << 1, unsigned(__double2loint(size)), place, row};
  }
  // Among equals LAPACK takes the first.
  __device__ bool beats(Candidate other) const {
    const Word size = Word(high) << 32 | low, others = Word(other.high) << 32 | other.low;
    return size > others | size == others & place < other.place;
  }
};

__device__ inline unsigned warp_max(unsigned x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(ALL, x);
#else
  for (int step = 16; step; step /= 2) x = max(x, __shfl_xor_sync(ALL, x, step));
  return x;
#endif
}

__device__ inline Candidate warp_best(Candidate own) {
  const unsigned high = warp_max(own.high);
  unsigned leaders = __ballot_sync(ALL, own.high == high);
  if (leaders & leaders - 1) {
    const unsigned low = warp_max(own.high == high ? own.low : 0);
    const unsigned earliness = own.high == high && own.low == low ? ~own.place : 0;
    leaders = __ballot_sync(ALL, earliness == warp_max(earliness));
  }
  const int lane = __ffs(leaders) - 1;
  return {high, __shfl_sync(ALL, own.low, lane), __shfl_sync(ALL, own.place, lane), __shfl_sync(ALL, own.row, lane)};
}

// Two words that pass between thread blocks. The lowest byte of each has the number of the column,
// from 1, so a reader knows when it has arrived and needs no fence.
struct alignas(16) Letter {
  Word first, second;

  __device__ static Letter of(unsigned a, unsigned b, unsigned small_a, unsigned small_b, unsigned tag) {
    return {Word(a) << 32 | small_a << 8 | tag, Word(b) << 32 | small_b << 8 | tag};
  }
  // The lowest byte of this is 0 once both words have arrived.
  __device__ unsigned lacks(unsigned tag) const { return unsigned(first) ^ tag | unsigned(second) ^ tag; }
};

__device__ inline void post(Letter* to, Letter x) {
  asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" :: "l"(to), "l"(x.first), "l"(x.second) : "memory");
}

__device__ inline Letter look(const Letter* at) {
  Letter x;
  asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];" : "=l"(x.first), "=l"(x.second) : "l"(at) : "memory");
  return x;
}

// For one column, each thread block's candidate, and then that row's strip. A thread block can be
// only one column ahead of another, so even and odd columns have a mailbox each.
template <typename T>
struct Mailbox {
  static constexpr int LETTERS = (sizeof(T) + 7) / 8;
  union Pieces {
    T number;
    unsigned words[LETTERS][2];
  };
  Letter* candidates;
  unsigned tag, lane;

  __device__ Mailbox(Letter* mail, int column)
      : candidates(mail + column % 2 * gridDim.x * (1 + LETTERS * STRIP)), tag(column + 1), lane(threadIdx.x % 32) {}
  __device__ Letter* entry(int block, int letter) const {
    return candidates + gridDim.x + (block * LETTERS + letter) * STRIP + lane;
  }

  __device__ void offer(Candidate x) const {
    if (!lane) post(candidates + blockIdx.x, Letter::of(x.high, x.low, x.place, x.row, tag));
  }
  __device__ void offer(T x) const {
    Pieces pieces = {};
    pieces.number = x;
#pragma unroll
    for (int at = 0; at < LETTERS; ++at)
      post(entry(blockIdx.x, at), Letter::of(pieces.words[at][0], pieces.words[at][1], 0, 0, tag));
  }

  template <int AT_ONCE>
  __device__ Candidate winner() const {
    Candidate best = Candidate::none();
    for (unsigned first = lane; first - lane < gridDim.x; first += 32 * AT_ONCE) {
      Letter seen[AT_ONCE];
      for (bool arrived = false; !arrived;) {
#pragma unroll
        for (int at = 0; at < AT_ONCE; ++at) seen[at] = look(candidates + min(first + 32 * at, gridDim.x - 1));
        unsigned missing = 0;
#pragma unroll
        for (int at = 0; at < AT_ONCE; ++at) missing |= seen[at].lacks(tag);
        arrived = !(missing & 255);
      }
#pragma unroll
      for (const Letter x : seen) {
        const Candidate other = {unsigned(x.first >> 32), unsigned(x.second >> 32), unsigned(x.first) >> 8, unsigned(x.second) >> 8};
        if (other.beats(best)) best = other;
      }
    }
    return warp_best(best);
  }
  __device__ T entry_from(int block) const {
    Pieces pieces;
    for (bool arrived = false; !arrived;) {
      arrived = true;
#pragma unroll
      for (int at = 0; at < LETTERS; ++at) {
        const Letter x = look(entry(block, at));
        pieces.words[at][0] = x.first >> 32, pieces.words[at][1] = x.second >> 32;
        arrived &= !(x.lacks(tag) & 255);
      }
    }
    return pieces.number;
  }
};

// What `factor_panel` leaves for `swap_rows`. Rows count from the panel's first.
template <typename T>
struct Outcome {
  int sources[WIDTH];  // which row is each pivot
  int places[WIDTH];   // where each of the first rows goes
  // The pivots' rows to the right of their strips. Other thread blocks may still be reading those
  // in the matrix when they are known.
  T upper[WIDTH][WIDTH];
};

// An entry that another thread block may have written.
template <typename T>
__device__ inline T fresh(const T* at) {
  T x;
#pragma unroll
  for (int p = 0; p < sizeof(T) / sizeof(x.part[0]); ++p) x.part[p] = __ldcg(at->part + p);
  return x;
}

// `a` is the panel's first entry, and is in row `top` of its matrix. The pivots are counted from 1
// in that matrix. `mail` starts as zeros. A thread block's size is a power of two.
template <typename Real, int PARTS>
__global__ void __launch_bounds__(32 * MOST_WARPS, sizeof(Real) * PARTS > 8 ? 1 : 2)
factor_panel(Number<Real, PARTS>* a, Long pitch, Long height, Long columns, Long top, int* pivots,
             Outcome<Number<Real, PARTS>>* outcome, Letter* mail) {
  using T = Number<Real, PARTS>;
  struct alignas(16) Row {
    T at[STRIP + 16 / sizeof(T)];  // the padding spreads a column over the banks
  };
  extern __shared__ Letter dynamic[];
  Row* const strip = (Row*)dynamic;          // a row for each thread
  __shared__ Row pivot_rows[STRIP], ahead;  // `ahead` has the last of them, from its pivot on
  __shared__ Candidate offers[MOST_WARPS], winners[STRIP];

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, block_bits = __ffs(blockDim.x) - 1;
  const unsigned first_row = blockIdx.x * blockDim.x, row = first_row + threadIdx.x;
  Row* const warps_strip = strip + 32 * warp;
  T* const warps_rows = a + (first_row + 32 * warp) * pitch + lane;
  unsigned place = row;
  bool active = row < height;  // it has not been a pivot yet

  const int width = columns;
  for (int left = 0; left < width; left += STRIP) {
    const unsigned in_strip = left + lane < width ? ALL : 0, loaded = __ballot_sync(ALL, active) & in_strip;
    T x[STRIP];
#pragma unroll
    for (int r = 0; r < 32; ++r) x[r] = loaded >> r & 1 ? warps_rows[r * pitch + left] : T{};
#pragma unroll
    for (int r = 0; r < 32; ++r) warps_strip[r].at[lane] = x[r];
    __syncwarp();
#pragma unroll
    for (int k = 0; k < STRIP; ++k) x[k] = strip[threadIdx.x].at[k];

    // The registers shift by one for each column, so x[0] is always in the column of the pivot.
#pragma unroll 1
    for (int j = 0; j < STRIP && left + j < width; ++j) {
      Candidate best = warp_best(active ? Candidate::of(x[0].size(), place, row) : Candidate::none());
      if (!lane) offers[warp] = best;
      __syncthreads();
      best = warp_best(lane < blockDim.x / 32 ? offers[lane] : Candidate::none());
      const int offering = best.row == NOWHERE ? 0 : best.row - first_row;
      if (warp == offering / 32) {
        const Mailbox<T> mailbox(mail, left + j);
        mailbox.offer(best);
        if (row == best.row) {
#pragma unroll
          for (int k = 0; k < STRIP; ++k) ahead.at[k] = x[k];
        }
        __syncwarp();
        T& entry = strip[offering].at[lane];
        mailbox.offer(*(lane < j ? &entry : ahead.at + lane - j));
        if (lane >= j && best.row != NOWHERE) entry = ahead.at[lane - j];  // in case it wins
        best = gridDim.x <= 64 ? mailbox.template winner<2>() : mailbox.template winner<4>();
        pivot_rows[j].at[lane] = ahead.at[(lane - j) & STRIP - 1] = mailbox.entry_from(best.row >> block_bits);
        if (!lane) winners[j] = best;
      }
      __syncthreads();
      best = winners[j];
      if (row == best.row) active = false, place = left + j;
      else if (place == left + j) place = best.place;
      if (active) {
        const T multiplier = strip[threadIdx.x].at[j] = x[0].over(ahead.at[0]);
#pragma unroll
        for (int k = 1; k < STRIP; ++k) x[k - 1] = x[k].less(multiplier, ahead.at[k]);
      }
    }

    if (row < STRIP && in_strip) pivots[top + left + lane] = top + winners[lane].place + 1;
    __syncwarp();
#pragma unroll 8
    for (int r = 0; r < 32; ++r)
      if (loaded >> r & 1) warps_rows[r * pitch + left] = warps_strip[r].at[lane];
    __threadfence();  // the letters have shown that all blocks have written their last update
    const unsigned remaining = __ballot_sync(ALL, active);
#pragma unroll 1
    for (int column = left + STRIP + lane; column < width; column += STRIP) {
#pragma unroll
      for (int i = 0; i < STRIP; ++i) x[i] = fresh(a + winners[i].row * pitch + column);
#pragma unroll
      for (int i = 1; i < STRIP; ++i)
#pragma unroll
        for (int k = 0; k < i; ++k) x[i] = x[i].less(pivot_rows[i].at[k], x[k]);
      if (row < 32) {
#pragma unroll
        for (int i = 0; i < STRIP; ++i) outcome->upper[left + i][column] = x[i];
      }
      constexpr int BATCH = 8;
#pragma unroll 1
      for (int start = 0; start < 32 && remaining >> start; start += BATCH) {
        T* const entries = warps_rows + start * pitch + (column - lane);
        T sums[BATCH];
#pragma unroll
        for (int r = 0; r < BATCH; ++r) sums[r] = remaining >> start + r & 1 ? entries[r * pitch] : T{};
#pragma unroll
        for (int k = 0; k < STRIP; ++k)
#pragma unroll
          for (int r = 0; r < BATCH; ++r) sums[r] = sums[r].less(warps_strip[start + r].at[k], x[k]);
#pragma unroll
        for (int r = 0; r < BATCH; ++r)
          if (remaining >> start + r & 1) entries[r * pitch] = sums[r];
      }
    }
    __threadfence();
    __syncwarp();
  }
  if (row < height && !active) outcome->sources[place] = row;
  if (row < width) outcome->places[row] = place;
}

// Makes a panel's swaps in all `columns` of the matrix, each thread block in 32 of them. `a` is the
// start of the panel's first row, and the panel starts in column `left`.
template <typename Real, int PARTS>
__global__ void __launch_bounds__(32 * SWAPPING_WARPS)
swap_rows(Number<Real, PARTS>* a, Long pitch, Long columns, Long left, Long width,
          const Outcome<Number<Real, PARTS>>* outcome) {
  constexpr int SHARE = WIDTH / SWAPPING_WARPS;
  const Long column = blockIdx.x * 32 + threadIdx.x % 32, in_panel = column - left;
  const int first = threadIdx.x / 32 * SHARE;
  Number<Real, PARTS> rising[SHARE], sinking[SHARE];
  int places[SHARE];
  bool rises[SHARE];
  a += column;
#pragma unroll
  for (int r = 0; r < SHARE; ++r) {
    const int i = first + r;
    const bool exists = i < width && column < columns;
    const bool is_kept = exists && (i / STRIP + 1) * STRIP <= in_panel && in_panel < width;
    const int source = exists ? outcome->sources[i] : i;
    places[r] = exists ? outcome->places[i] : -1;
    rises[r] = is_kept || source != i;
    if (rises[r]) rising[r] = *(is_kept ? &outcome->upper[i][in_panel] : a + source * pitch);
    if (places[r] >= width) sinking[r] = a[i * pitch];
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < SHARE; ++r) {
    if (rises[r]) a[(first + r) * pitch] = rising[r];
    if (places[r] >= width) a[places[r] * pitch] = sinking[r];
  }
}
