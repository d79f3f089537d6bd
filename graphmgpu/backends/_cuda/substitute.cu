// Forward substitution with a small lower triangle and many right-hand sides: x <- inv(a) x.
//
// A thread block takes COLUMNS right-hand sides. Its threads form GROUPS groups, and each thread
// keeps ROWS consecutive entries of one column in registers. In step s, group s finishes its rows
// and publishes them; the groups below subtract them. Nothing is inverted but single diagonal
// entries, so the backward error is that of ordinary substitution.
//
// Strides count elements and may be negative: an upper triangle is a lower one read backwards.
// Entries above the diagonal are never read, nor is the diagonal when `unit` is set.

constexpr int ROWS = 16;
constexpr int GROUPS = 8;
constexpr int COLUMNS = 64;
constexpr int ORDER = ROWS * GROUPS;  // the largest triangle
constexpr int THREADS = COLUMNS * GROUPS;
constexpr int SHARE = ORDER * ROWS / THREADS;  // entries of a panel that one thread fetches

template <typename T>
__global__ void __launch_bounds__(THREADS)
substitute(const T* __restrict__ a, long long a_row, long long a_col,
           T* __restrict__ x, long long x_row, long long x_col,
           int n, int width, int unit) {
  // Columns [s ROWS, (s + 1) ROWS) of the triangle, transposed, with reciprocals on the diagonal.
  // The padding spreads the stores over the banks and keeps rows aligned for wide loads.
  __shared__ __align__(16) T panel[ROWS][ORDER + 16 / sizeof(T)];
  __shared__ T solved[ROWS][COLUMNS];

  const int lane = threadIdx.x % COLUMNS;
  const int group = threadIdx.x / COLUMNS;
  const int first = group * ROWS;
  const long long column = (long long)blockIdx.x * COLUMNS + lane;
  const int rows = column < width ? n - first : 0;
  x += first * x_row + column * x_col;

  // The next panel travels through registers while this one is in use.
  const int panel_column = threadIdx.x % ROWS;
  T ahead[SHARE];
  auto panel_row = [&](int part) { return (threadIdx.x + part * THREADS) / ROWS; };
  auto fetch = [&](int step) {
#pragma unroll
    for (int part = 0; part < SHARE; ++part) {
      const int i = panel_row(part), j = step * ROWS + panel_column;
      const bool stored = i < n && (j < i || (j == i && !unit));
      ahead[part] = stored ? a[i * a_row + j * a_col] : T(i == j);
    }
  };
  fetch(0);

  T mine[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) mine[i] = i < rows ? x[i * x_row] : T(0);

  for (int step = 0; step * ROWS < n; ++step) {
#pragma unroll
    for (int part = 0; part < SHARE; ++part) {
      const int i = panel_row(part);
      if (i == step * ROWS + panel_column) ahead[part] = T(1) / ahead[part];
      panel[panel_column][i] = ahead[part];
    }
    __syncthreads();
    fetch(step + 1);

    if (group == step) {
#pragma unroll
      for (int j = 0; j < ROWS; ++j) {
        mine[j] *= panel[j][first + j];
#pragma unroll
        for (int i = j + 1; i < ROWS; ++i) mine[i] -= panel[j][first + i] * mine[j];
      }
#pragma unroll
      for (int j = 0; j < ROWS; ++j) solved[j][lane] = mine[j];
    }
    __syncthreads();

    if (group > step) {
#pragma unroll
      for (int j = 0; j < ROWS; ++j) {
        const T known = solved[j][lane];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) mine[i] -= panel[j][first + i] * known;
      }
    } else if (group == step) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        if (i < rows) x[i * x_row] = mine[i];
    }
    __syncthreads();
  }
}
