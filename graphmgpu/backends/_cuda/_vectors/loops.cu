// One loop of an iterative solver. `_source.py` writes what is particular to it:
//
//   VECTORS, SUMS, ENDS   how many vectors and sums it has, and whether it changes any scalar
//   WITH_PRODUCT          whether it begins with a sparse product
//   update_row            its updates and sums for one row
//   end_loop              its arithmetic on scalars
//
// Every block reads the scalars as it starts, and the block that ends last changes them.

constexpr int LOADS = 8;               // entries that a thread has in flight
constexpr int CHUNK = 32 * LOADS;      // and a warp

struct Arguments {
  T* vectors[VECTORS];  // with a product, the first is its source
  S* scalars;
  S* of_blocks;
  unsigned* ticket;
  // The rest is only for a product.
  const int* columns;
  const T* values;
  const int* tops;
  const Offset* firsts;
  const unsigned short* offsets;
  const T* of_pieces;  // from `multiply_pieces`, which runs first
  int count;  // of slices, or without a product of rows
};

struct State {
  S scalars[SCALARS], sums[SUMS + 1];

  __device__ explicit State(const Arguments& a) {
#pragma unroll
    for (int i = 0; i < SCALARS; ++i) scalars[i] = a.scalars[i];
#pragma unroll
    for (int i = 0; i <= SUMS; ++i) sums[i] = S(0);
  }
  __device__ bool has_stopped() const { return scalars[0] != S(0); }
  __device__ void end(const Arguments& a) {
    if constexpr (ENDS)
      if (ends_grid<SUMS>(sums, a.of_blocks, a.ticket)) end_loop(a.scalars, sums);
  }
};

#if !WITH_PRODUCT

__global__ __launch_bounds__(THREADS) void plain_loop(const Arguments a) {
  State state(a);
  if (state.has_stopped()) return;
  for (Offset row = thread_number(); row < a.count; row += Offset(gridDim.x) * THREADS)
    update_row(a.vectors, row, T(0), state.scalars, state.sums);
  state.end(a);
}

#else

// The matrix is read once, so it should not push the vectors out of the caches.
template <typename R> __device__ R streamed(const R* at) { return __ldcs(at); }
template <typename R> __device__ complex<R> streamed(const complex<R>* at) { return *at; }

// Rows of equal length would otherwise meet in the same banks of shared memory.
__device__ inline int padded(int place) { return place + place / 16; }

struct Slice {
  int top, height;
  Offset first, end;

  __device__ Slice(const Arguments& a, int number) : top(0), height(0), first(0), end(0) {
    if (number < a.count) {
      top = a.tops[number], height = a.tops[number + 1] - top;
      first = a.firsts[number], end = a.firsts[number + 1];
    }
  }
};

// The loop begins with a sparse product, by CSR-Stream (Greathouse and Daga, 2014). A warp reads
// its slice's entries in order, and puts their products in shared memory. Each row's team of
// threads then sums its own.
__global__ __launch_bounds__(THREADS, sizeof(T) > 8 ? 2 : 4) void product_loop(const Arguments a) {
  __shared__ __align__(16) char memory[WARPS][(CHUNK + CHUNK / 16) * sizeof(T)];
  State state(a);
  if (state.has_stopped()) return;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T* products = reinterpret_cast<T*>(memory[warp]);
  const T* source = a.vectors[0];

  // Neighbouring rows tend to read the same entries of the source, so one block takes them.
  const int first = Offset(a.count) * blockIdx.x / gridDim.x;
  const int beyond = Offset(a.count) * (blockIdx.x + 1) / gridDim.x;
  Slice next(a, first + warp);
  for (int number = first + warp; number < beyond; number += WARPS) {
    const Slice slice = next;
    next = Slice(a, number + WARPS);
    const int shift = __clz(slice.height - 1) - 27, team = 1 << shift;
    const int own = lane >> shift, member = lane & (team - 1), count = slice.end - slice.first;
    const bool active = own < slice.height;
    T sum = T(0);
    if (slice.height == 1 && count > LONG) {
      const T* of_pieces = a.of_pieces + slice.first / (LONG / 2);
      for (int piece = lane; piece <= (count - 1) / LONG; piece += 32) sum += of_pieces[piece];
    } else {
      const int begin = active ? a.offsets[slice.top + own] : count;
      const int end = own + 1 < slice.height ? a.offsets[slice.top + own + 1] : count;
      for (int done = 0; done < count; done += CHUNK) {
        int columns[LOADS];
        T values[LOADS], entries[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
          const int at = done + 32 * i + lane;
          columns[i] = at < count ? streamed(a.columns + slice.first + at) : 0;
          values[i] = at < count ? streamed(a.values + slice.first + at) : T(0);
        }
#pragma unroll
        for (int i = 0; i < LOADS; ++i) entries[i] = source[columns[i]];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) products[padded(32 * i + lane)] = values[i] * entries[i];
        __syncwarp();
        const int last = min(end - done, CHUNK);
#pragma unroll 4
        for (int at = max(begin - done, 0) + member; at < last; at += team)
          sum += products[padded(at)];
        __syncwarp();
      }
    }
    sum = warp_sum(sum, team);
    if (active && member == 0)
      update_row(a.vectors, slice.top + own, sum, state.scalars, state.sums);
  }
  state.end(a);
}

#endif
