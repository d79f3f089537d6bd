// One step of modified Gram-Schmidt that reads the basis twice, as iterative/_gmres.py describes.
// The basis has `count` rows of n entries.

constexpr int GROUP = 8;  // rows of the basis for which a thread keeps sums

// Neighbouring blocks take the same entries of different rows of the basis, so that the cache
// serves them the last two. `of_blocks` gets 2 by `count` by `parts` sums.
__global__ __launch_bounds__(THREADS) void project(const T* __restrict__ basis, int n, int count,
                                                   int groups, S* of_blocks) {
  const int group = blockIdx.x % groups, part = blockIdx.x / groups, parts = gridDim.x / groups;
  S sums[GROUP][2];
#pragma unroll
  for (int i = 0; i < GROUP; ++i) sums[i][0] = sums[i][1] = S(0);
  for (Offset at = Offset(part) * THREADS + threadIdx.x; at < n; at += Offset(parts) * THREADS) {
    const T u = basis[Offset(count - 2) * n + at], w = basis[Offset(count - 1) * n + at];
    T entries[GROUP];
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      const int row = group + i * groups;
      entries[i] = row < count ? basis[Offset(row) * n + at] : T(0);
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      sums[i][0] += conjugate(S(entries[i])) * S(u);
      sums[i][1] += conjugate(S(entries[i])) * S(w);
    }
  }
#pragma unroll
  for (int i = 0; i < GROUP; ++i) {
    const int row = group + i * groups;
    if (row < count) {
      const S with_u = block_sum(sums[i][0]), with_w = block_sum(sums[i][1]);
      if (threadIdx.x == 0) {
        of_blocks[Offset(row) * parts + part] = with_u;
        of_blocks[Offset(count + row) * parts + part] = with_w;
      }
    }
  }
}

// A block for each of those sums. The two rows of `sums` are `pitch` entries apart.
__global__ void add_parts(const S* of_blocks, int parts, int count, S* sums, int pitch) {
  S total = S(0);
  for (int part = threadIdx.x; part < parts; part += THREADS)
    total += of_blocks[Offset(blockIdx.x) * parts + part];
  total = block_sum(total);
  if (threadIdx.x == 0) sums[blockIdx.x / count * pitch + blockIdx.x % count] = total;
}

// One block solves the triangle of dot products, by columns.
__global__ void substitute_table(S* table, int pitch, int column) {
  const auto product = [&](int i, int j) { return conjugate(table[Offset(2 * i) * pitch + j]); };
  S* own = table + Offset(2 * column + 1) * pitch;
  for (int j = 0; j < column; ++j) {
    const S solved = own[j] / product(j, j);
    for (int i = j + 1 + threadIdx.x; i <= column; i += THREADS) own[i] -= product(i, j) * solved;
    __syncthreads();
  }
  for (int j = threadIdx.x; j <= column; j += THREADS) own[j] /= product(j, j);
  if (threadIdx.x == 0) {
    const double square = size_of(own[column + 1]);
    own[column + 1] = S(square == 0 ? 0 : 1 / sqrt(square));
  }
}

__global__ __launch_bounds__(THREADS) void subtract(const T* __restrict__ basis, int n, int count,
                                                    const S* __restrict__ weights, T* w, S* square,
                                                    S* of_blocks, unsigned* ticket) {
  S sum = S(0);
  for (Offset at = thread_number(); at < n; at += Offset(gridDim.x) * THREADS) {
    T value = w[at];
    for (int first = 0; first < count; first += GROUP) {
      T entries[GROUP];
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        entries[i] = first + i < count ? basis[Offset(first + i) * n + at] : T(0);
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        if (first + i < count) value -= T(weights[first + i]) * entries[i];
    }
    w[at] = value = value * T(weights[count]);
    sum += conjugate(S(value)) * S(value);
  }
  if (ends_grid<1>(&sum, of_blocks, ticket)) *square = sum;
}
