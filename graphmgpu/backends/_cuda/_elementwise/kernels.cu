// The kernels around the generated code of a chain, which defines these before this file:
//   State                              what the chain gives for one entry, or for several
//   State chain(arguments, position)
//   void store(arguments, position, kept, state)
//   State merge(a, b), and FOLDS       if the chain ends in a reduction
//
// The looped indices are cut into groups of UNROLL for each of a block's `lanes`, and the groups are
// dealt in turn to `splits` blocks. The order of a reduction follows from the tile's shape alone, so
// its bits depend neither on the card, nor on the strides, nor on what was fused.

constexpr int THREADS = 256, UNROLL = 4;

struct Grid {
  Index kept, looped, splits;  // how many there are of each
  Index lanes_along_x;         // the looped indices are the ones that run along memory
};

struct Thread {
  int lane, lanes, lane_stride;
  Index kept, split;

  __device__ Thread(const Grid& grid) {
    const bool x = grid.lanes_along_x;
    // Neighbouring blocks read neighbouring memory.
    const unsigned inner = x ? grid.splits : gridDim.x / unsigned(grid.splits);
    const unsigned slow = blockIdx.x / inner, fast = blockIdx.x - slow * inner;
    lane = x ? threadIdx.x : threadIdx.y;
    lanes = x ? blockDim.x : blockDim.y;
    lane_stride = x ? 1 : blockDim.x;
    split = x ? fast : slow;
    kept = x ? Index(slow) * blockDim.y + threadIdx.y : Index(fast) * blockDim.x + threadIdx.x;
  }

  __device__ Index first() const { return split * lanes * UNROLL + lane; }
};

// Past the end, the last entry is read again. Without branches, all loads are in flight together.
template <typename Read>
__device__ void read_group(const Grid& grid, Index first, int lanes, Read read, State* states) {
#pragma unroll
  for (int j = 0; j < UNROLL; ++j) states[j] = read(min(first + j * lanes, grid.looped - 1));
}

#ifndef FOLDS

// Each block takes one group.
extern "C" __global__ void __launch_bounds__(THREADS) map_entries(Arguments arguments, Grid grid) {
  const Thread t(grid);
  if (t.kept >= grid.kept) return;
  State states[UNROLL];
  const auto read = [&](Index i) { return chain(arguments, Position(arguments, t.kept, i)); };
  read_group(grid, t.first(), t.lanes, read, states);
#pragma unroll
  for (int j = 0; j < UNROLL; ++j) {
    const Index i = t.first() + j * t.lanes;
    if (i < grid.looped) store(arguments, Position(arguments, t.kept, i), grid.kept, states[j]);
  }
}

#else

// Merges all that a block reads for each kept index. That goes to `partial` if there are several
// splits, and else to the result.
template <typename Read>
__device__ void fold(const Arguments& arguments, const Grid& grid, const Thread& t, Read read,
                     State* partial) {
  __shared__ __align__(16) char bytes[THREADS * sizeof(State)];
  State* own = reinterpret_cast<State*>(bytes) + threadIdx.y * blockDim.x + threadIdx.x;
  const auto has_entries = [&](int ahead) {
    return t.kept < grid.kept && t.first() + ahead < grid.looped;
  };

  if (has_entries(0)) {
    State total;
    for (Index i = t.first(); i < grid.looped; i += grid.splits * t.lanes * UNROLL) {
      State s[UNROLL];
      read_group(grid, i, t.lanes, read, s);
      if (i + (UNROLL - 1) * t.lanes < grid.looped) {
        s[0] = merge(merge(s[0], s[1]), merge(s[2], s[3]));
      } else {
        if (i + t.lanes < grid.looped) s[0] = merge(s[0], s[1]);
        if (i + 2 * t.lanes < grid.looped) s[0] = merge(s[0], s[2]);
      }
      if (i == t.first()) total = s[0];
      else total = merge(total, s[0]);
    }
    *own = total;
  }
#pragma unroll 1
  for (int ahead = t.lanes / 2; ahead > 0; ahead /= 2) {
    __syncthreads();
    if (t.lane < ahead && has_entries(ahead)) *own = merge(*own, own[ahead * t.lane_stride]);
  }
  if (t.lane > 0 || !has_entries(0)) return;
  if (grid.splits > 1) partial[t.split * grid.kept + t.kept] = *own;
  else store(arguments, Position(arguments, t.kept, 0), grid.kept, *own);
}

extern "C" __global__ void __launch_bounds__(THREADS)
fold_entries(Arguments arguments, Grid grid, State* partial) {
  const Thread t(grid);
  const auto read = [&](Index i) { return chain(arguments, Position(arguments, t.kept, i)); };
  fold(arguments, grid, t, read, partial);
}

// The second pass, whose looped indices are the splits of the first.
extern "C" __global__ void __launch_bounds__(THREADS)
fold_splits(Arguments arguments, Grid grid, State* partial) {
  const Thread t(grid);
  fold(arguments, grid, t, [&](Index i) { return partial[i * grid.kept + t.kept]; }, partial);
}

#endif
