// The guard, which finds how many moduli prove the error bound in each row and column of a product.

constexpr int THREADS = 256, CHECKED_ROWS = 32, DECIDING_THREADS = 1024;

// The real or the imaginary part of a complex row, for some number of moduli.
struct Part {
  float norm1, unit, error;
  __device__ Part() {}
  __device__ Part(const Survey& survey, int p, Long i, float row_error)
      : norm1(survey.part_norm1(p, i)), unit(survey.part_unit(p, i)),
        error(norm1 > 0 ? row_error * 0.70710683f : 0) {}  // the root of a half, rounded up
};

// Raises the `needs` of the rows and the columns of a band of the product that starts at row `top`
// and column `left`. An entry that fails counts against whichever of the two has the higher peak.
// `sums` are the products of the magnitudes; a normwise product has none.
//
// `BY_PARTS`, a complex product's real and imaginary part must each keep to `part_tolerance` too. It
// has four more planes of sums, of the parts: real by real, imaginary by imaginary, real by
// imaginary, and imaginary by real.
template <bool BY_PARTS>
__global__ void __launch_bounds__(THREADS, BY_PARTS ? 2 : 4)
prove(Byte* a_memory, Long a_rows, Byte* b_memory, Long b_rows, Long top, Long left, Long width,
      const unsigned* sums, Long depth, double tolerance, double part_tolerance, Long most, int* needs) {
  const Survey a{a_memory, a_rows}, b{b_memory, b_rows};
  const Long word = Long(blockIdx.x) * THREADS + threadIdx.x, first = Long(blockIdx.y) * CHECKED_ROWS;
  if (4 * word >= width) return;  // whole warps leave
  const float allowed = tolerance, part_allowed = part_tolerance, k = depth;
  const Long plane = Long(gridDim.y) * CHECKED_ROWS * width / 4;
  constexpr int PLANES = BY_PARTS ? 5 : 1;

  // A thread keeps count for its four columns, and for one of its warp's rows.
  const int lane = threadIdx.x % 32, own_row = top + first + lane;
  int columns[4], column_needs[4] = {}, row_need = 0, count = a.least(own_row);
  float b_peak[4];
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    columns[e] = left + column_at(4 * word + e);
    b_peak[e] = b.peak(columns[e]);
    count = max(count, int(b.least(columns[e])));
  }
  for (int step = 16; step; step /= 2) count = max(count, __shfl_xor_sync(~0u, count, step));

  for (; count <= most; ++count) {
    float beta[4], b_norm[4];
    Part b_parts[4][2];
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int j = columns[e];
      beta[e] = b.error(count, j);
      b_norm[e] = b.norm1(j) + k * beta[e];
      if constexpr (BY_PARTS) b_parts[e][0] = {b, 0, j, beta[e]}, b_parts[e][1] = {b, 1, j, beta[e]};
    }
    const int need = count < most ? count + 1 : NO_PROOF;
    unsigned failed_rows = 0;
    bool has_failed = false;
#pragma unroll 4
    for (int row = 0; row < CHECKED_ROWS; ++row) {
      const Long i = first + row;
      const float alpha = a.error(count, top + i), a_norm = a.norm1(top + i), a_peak = a.peak(top + i);
      unsigned codes[PLANES];
#pragma unroll
      for (int at = 0; at < PLANES; ++at) codes[at] = sums ? sums[at * plane + i * width / 4 + word] : 0;
      const auto yardstick = [&](int at, int e) { return sums ? Floored::value(codes[at] >> 8 * e & 255) : 1; };
      Part a_parts[2];
      if constexpr (BY_PARTS) a_parts[0] = {a, 0, top + i, alpha}, a_parts[1] = {a, 1, top + i, alpha};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        bool proven = alpha * b_norm[e] + a_norm * beta[e] <= allowed * yardstick(0, e);
        if constexpr (BY_PARTS) {
#pragma unroll
          for (int imaginary = 0; imaginary < 2; ++imaginary) {
            float error = 0, size = 0;
#pragma unroll
            for (int p = 0; p < 2; ++p) {
              const Part x = a_parts[p], y = b_parts[e][p ^ imaginary];
              error += x.error * (y.norm1 + k * y.error) + x.norm1 * y.error;
              size += x.unit * y.unit * yardstick(1 + 2 * imaginary + p, e);
            }
            proven &= error <= part_allowed * size;
          }
        }
        const bool blames_row = a_peak >= b_peak[e];
        has_failed |= !proven;
        if (!proven && blames_row) failed_rows |= 1u << row;
        if (!proven && !blames_row) column_needs[e] = need;
      }
    }
    if (!__any_sync(~0u, has_failed)) break;
    for (int step = 16; step; step /= 2) failed_rows |= __shfl_xor_sync(~0u, failed_rows, step);
    if (failed_rows >> lane & 1) row_need = need;
  }
  if (row_need) atomicMax(needs + own_row, row_need);
#pragma unroll
  for (int e = 0; e < 4; ++e)
    if (column_needs[e]) atomicMax(needs + a_rows + columns[e], column_needs[e]);
}

// What the host learns of a block. The needs of its rows and then of its columns follow this.
struct Findings {
  int least, greatest;  // the fewest moduli that the surveys allow, and the most that any line needs
  int lowest, highest;  // sums of the exponents of a row's and a column's 2-norm
};

// Tells the host, and clears the needs. If at most `ready` moduli serve all lines, the host has
// nothing to weigh, and the next kernels find that number in `decided`. Otherwise they find 0.
__global__ void __launch_bounds__(DECIDING_THREADS)
decide(Byte* a_memory, Long a_rows, Byte* b_memory, Long b_rows, Long ready, int* needs, int* decided,
       Findings* for_host) {
  __shared__ int least, greatest, highest[2], lowest[2];
  if (threadIdx.x < 2) least = greatest = 0, highest[threadIdx.x] = ZEROS, lowest[threadIdx.x] = -ZEROS;
  __syncthreads();
  Byte* told = (Byte*)(for_host + 1);
  for (int side = 0; side < 2; ++side, needs += a_rows, told += a_rows) {
    const Survey panel = side ? Survey{b_memory, b_rows} : Survey{a_memory, a_rows};
    int high = ZEROS, low = -ZEROS, fewest = 0, most = 0;
    for (Long i = 4 * threadIdx.x; i < panel.rows; i += 4 * DECIDING_THREADS) {
      int own[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int exponent = panel.exponent(i + e);
        high = max(high, exponent);
        low = min(low, exponent == ZEROS ? -ZEROS : exponent);
        fewest = max(fewest, int(panel.least(i + e)));
        most = max(most, own[e] = max(needs[i + e], int(panel.unusable(i + e))));
      }
      *(int4*)(needs + i) = int4{};
      *(unsigned*)(told + i) = packed(own[0], own[1], own[2], own[3]);
    }
    atomicMax(highest + side, high), atomicMin(lowest + side, low);
    atomicMax(&least, fewest), atomicMax(&greatest, max(fewest, most));
  }
  __syncthreads();
  if (threadIdx.x) return;
  *decided = greatest <= ready ? greatest : 0;
  *for_host = {least, greatest, lowest[0] + lowest[1], highest[0] + highest[1]};
}
