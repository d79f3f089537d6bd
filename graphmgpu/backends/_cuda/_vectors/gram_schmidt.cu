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

// One warp solves the triangle of dot products, 32 rows at a time. A lane loads all of its row
// before the first unknown is found, so that no step waits for memory.
__global__ void substitute_table(S* table, int pitch, int column) {
  const int lane = threadIdx.x;
  S* own = table + Offset(2 * column + 1) * pitch;
  for (int top = 0; top <= column; top += 32) {
    const int i = min(top + lane, column);
    const S* products = table + Offset(2 * i) * pitch;
    S value = own[i], row[32];
#pragma unroll
    for (int j = 0; j < 32; ++j) row[j] = conjugate(products[min(top + j, i)]);
    const double reciprocal = 1 / size_of(products[i]);
#pragma unroll 8
    for (int j = 0; j < top; ++j) value -= conjugate(products[j]) * own[j];
#pragma unroll
    for (int j = 0; j < 32; ++j) {
      const S solved = from_lane(value * reciprocal, lane ^ j);
      if (top + j < i) value -= row[j] * solved;
    }
    if (top + lane <= column) own[i] = value * reciprocal;
    __syncwarp();
  }
  if (lane == 0) {
    const double square = size_of(own[column + 1]);
    own[column + 1] = S(square == 0 ? 0 : 1 / sqrt(square));
  }
}

// It runs from the last entries to the first, since `project` has left the last in the cache.
__global__ __launch_bounds__(THREADS) void subtract(const T* __restrict__ basis, int n, int count,
                                                    const S* __restrict__ weights, T* w, S* square,
                                                    S* of_blocks, unsigned* ticket) {
  S sum = S(0);
  const Offset last = (Offset(n) + THREADS - 1) / THREADS * THREADS - 1;
  for (Offset at = last - thread_number(); at >= 0; at -= Offset(gridDim.x) * THREADS) {
    if (at >= n) continue;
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
