// The analysis of a sparse triangle: the level of each row, and a copy of the rows in level order.
//
// A row's level is one more than the highest among the rows that it reads. The input is CSR with
// sorted columns. In the copy, each row runs from its farthest entry to the diagonal.

constexpr int LEVEL_THREADS = 256;

struct Triangle {
  const Offset* starts;
  int n, lower, diagonal;  // `diagonal` is 1 if every row stores one
};

// `levels` is filled with -1, and has one more entry, from which blocks draw their tickets. A row
// waits only for rows with earlier tickets, whose blocks have therefore started.
__global__ void find_levels(Triangle a, const int* columns, volatile int* levels) {
  __shared__ volatile int near[LEVEL_THREADS];
  __shared__ int first;
  if (threadIdx.x == 0) first = (atomicAdd(const_cast<int*>(levels) + a.n, 1) + 1) * LEVEL_THREADS;
  near[threadIdx.x] = -1;
  __syncthreads();

  const auto rank = [&](int row) { return a.lower ? row : a.n - 1 - row; };  // its own inverse
  const auto level_at = [&](Offset entry) {
    const int column = columns[entry], within = rank(column) - first;
    return within >= 0 ? near[within] : levels[column];
  };
  const int step = a.lower ? 1 : -1, lane = threadIdx.x % 32;
  bool open = int(threadIdx.x) < a.n - first;
  const int row = open ? rank(first + threadIdx.x) : 0;
  Offset next = a.lower ? a.starts[row] : a.starts[row + 1] - 1;
  int left = open ? a.starts[row + 1] - a.starts[row] - a.diagonal : 0, highest = -1;

  while (const unsigned waiting = __ballot_sync(WARP, open)) {
    // The whole warp reads for the first open row, if that is a long one.
    const int leader = __ffs(waiting) - 1;
    if (__shfl_sync(WARP, left, leader) >= 32) {
      int found = level_at(__shfl_sync(WARP, next, leader) + step * lane);
      const bool known = __all_sync(WARP, found >= 0);
      for (int by = 16; by; by /= 2) found = max(found, from_lane(found, by));
      if (known && lane == leader) highest = max(highest, found), next += 32 * step, left -= 32;
    }
    int found[HELD], taken = 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) found[i] = i < left ? level_at(next + step * i) : -1;
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      if (taken == i && found[i] >= 0) highest = max(highest, found[i]), ++taken;
    next += step * taken, left -= taken;
    if (open && !left) near[threadIdx.x] = levels[row] = highest + 1, open = false;
  }
}

// Rows sort by level, and within it by the logarithm of the number of threads that they need.
template <typename Key>
__global__ void sort_keys(Triangle a, const int* levels, Key* keys) {
  const Offset row = thread_number();
  if (row >= a.n) return;
  const Offset length = a.starts[row + 1] - a.starts[row] - a.diagonal;
  int shift = 0;
  while (shift < 5 && (HELD << shift) < length) ++shift;
  keys[row] = Key(levels[row]) * 8 + shift;
}

// For each place in the order: the row's length, and, if a warp's slice of rows begins here, one
// more than its shift. All rows of a slice have one key.
template <typename Key>
__global__ void describe_order(Triangle a, const int* rows, const Key* keys, Offset* lengths,
                               unsigned char* heads) {
  const Offset place = thread_number();
  if (place >= a.n) return;
  const int row = rows[place], shift = keys[row] % 8;
  lengths[place] = a.starts[row + 1] - a.starts[row];
  heads[place] = place % (32 >> shift) == 0 || keys[rows[place - 1]] != keys[row] ? shift + 1 : 0;
}

// For each run of GATED places, a place `lag` levels back, or -1. The solve waits at this gate
// before it polls the entries that it needs.
__global__ void find_gates(int n, const int* rows, const int* levels, int lag, int* gates) {
  const Offset place = thread_number() * GATED;
  if (place >= n) return;
  const auto start_of = [&](int level) {
    int low = 0;
    for (int high = place; low < high;) {
      const int middle = low + (high - low) / 2;
      if (levels[rows[middle]] < level) low = middle + 1; else high = middle;
    }
    return low;
  };
  const int level = levels[rows[place]], back = level - lag;
  const int alike = start_of(back) + (place - start_of(level));  // so that few share a gate
  gates[place / GATED] = back < 0 ? -1 : min(alike, start_of(back + 1) - 1);
}

__global__ void invert(int n, const int* rows, int* places) {
  const Offset place = thread_number();
  if (place < n) places[rows[place]] = place;
}

// Moves `count` entries, which begin at entry `first` of the input, to the level-ordered copy.
// With `Columns`, they are renumbered as the rows are.
template <typename T, bool Columns>
__global__ void reorder(Triangle a, const int* places, const Offset* ordered_starts, Offset first,
                        Offset count, const T* entries, T* ordered) {
  const Offset i = thread_number(), entry = first + i;
  if (i >= count) return;
  int row = 0;
  for (int end = a.n; end - row > 1;) {
    const int middle = row + (end - row) / 2;
    if (a.starts[middle] <= entry) row = middle; else end = middle;
  }
  const Offset within = a.lower ? entry - a.starts[row] : a.starts[row + 1] - 1 - entry;
  T& target = ordered[ordered_starts[places[row]] + within];
  if constexpr (Columns) target = places[entries[i]]; else target = entries[i];
}
