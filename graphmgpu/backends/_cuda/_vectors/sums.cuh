// Sums over a whole grid, in a fixed order. It is put before each .cu file of this folder, and
// follows the definitions of T, the type of the vectors, and S, that of scalars and sums.

constexpr int THREADS = 256, WARPS = THREADS / 32;

template <typename R> __device__ R conjugate(R value) { return value; }
template <typename R> __device__ complex<R> conjugate(complex<R> value) { return conj(value); }
__device__ inline double size_of(double value) { return fabs(value); }
__device__ inline double size_of(complex<double> value) { return hypot(value.real(), value.imag()); }

// A value that another block has written, which this block's cache may not know of.
__device__ inline double fresh(const double* at) { return *static_cast<const volatile double*>(at); }
__device__ inline complex<double> fresh(const complex<double>* at) {
  const double* parts = reinterpret_cast<const double*>(at);
  return {fresh(parts), fresh(parts + 1)};
}

template <typename V> __device__ V warp_sum(V value, int lanes = 32) {
  for (int mask = 1; mask < lanes; mask *= 2) value += from_lane(value, mask);
  return value;
}

// All threads of a block must call it, and all get the result.
__device__ inline S block_sum(S value) {
  __shared__ __align__(16) char memory[WARPS * sizeof(S)];
  S* of_warps = reinterpret_cast<S*>(memory);
  value = warp_sum(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  S total = of_warps[0];
  for (int warp = 1; warp < WARPS; ++warp) total += of_warps[warp];
  return total;
}

// All threads of the grid must call it. It is true in one of them, in the block that ends last,
// whose `sums` are then those of the grid. No block waits for another. The ticket starts at 0, and
// is 0 again at the end.
template <int Count>
__device__ bool ends_grid(S* sums, S* of_blocks, unsigned* ticket) {
  __shared__ bool is_last;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const S total = block_sum(sums[i]);
    if (threadIdx.x == 0) of_blocks[i * gridDim.x + blockIdx.x] = total;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return false;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    S total = S(0);
    for (int block = threadIdx.x; block < gridDim.x; block += THREADS)
      total += fresh(of_blocks + i * gridDim.x + block);
    sums[i] = block_sum(total);
  }
  return threadIdx.x == 0;
}
