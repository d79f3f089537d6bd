// The eigenpairs of D + z z^T, for an ascending diagonal D (Gu and Eisenstat, 1995).
//
// The eigenvalues are the roots of the secular equation 1 + sum(z[i]² / (D[i] - x)) = 0. One lies
// above each pole D[i], and below the next. A root is kept as an offset from the nearer of those, so
// its distance from any pole is accurate. z is then fitted to the roots as they were computed, which
// makes the vectors z[i] / (D[i] - x) orthogonal however close the roots are.
//
// Pole i is taken as D[i] + i `apart`, for an `apart` far below a rounding error. So no two poles are
// equal, and none have to be deflated by rotations.

struct Spectrum {
  const double* diagonal;
  int count;
  double apart;
  int* origins;
  double* offsets;

  __device__ double pole_less_pole(int i, int j) const { return diagonal[i] - diagonal[j] + (i - j) * apart; }
  __device__ double pole_less_root(int i, int j) const { return pole_less_pole(i, origins[j]) - offsets[j]; }

  // The root or pole that this warp works for. Spare warps repeat the last.
  __device__ int own() const { return min(int((blockIdx.x * blockDim.x + threadIdx.x) / 32), count - 1); }

  template <typename Function>
  __device__ void in_turns(int start, int stop, Function function) const {
#pragma unroll 4
    for (int i = start + threadIdx.x % 32; i < stop; i += 32) function(i);
  }
};

// Some terms of the secular equation at one point, and their derivative.
struct Terms {
  double sum = 0, slope = 0;

  __device__ Terms(const Spectrum& s, const double* z, int start, int stop, int origin, double offset) {
    s.in_turns(start, stop, [&](int i) {
      const double ratio = z[i] / (s.pole_less_pole(i, origin) - offset);
      sum += z[i] * ratio, slope += ratio * ratio;
    });
    sum = warp_sum(sum), slope = warp_sum(slope);
  }
};

// The root between 0 and `gap` of c - p / x + q / (gap - x). That has the given value at x, where its
// last two terms have the slopes `behind` and `ahead`. It is the middle way of Li (1994).
__device__ inline double interpolated(double x, double gap, double value, double behind, double ahead) {
  const double p = x * x * behind, q = (gap - x) * (gap - x) * ahead;
  const double c = value + x * behind - (gap - x) * ahead, h = c * gap + p + q;
  const double root = sqrt((c * gap + q - p) * (c * gap + q - p) + 4 * p * q);
  return h > 0 ? 2 * p * gap / (h + root) : (h - root) / (2 * c);
}

// The last root is less than `reach` above its pole. Where interpolation fails, bisection on the bits
// of a distance takes over, and that ends at neighbouring doubles.
__global__ void find_roots(const double* diagonal, int count, double apart, int* origins, double* offsets,
                           const double* z, double reach) {
  const Spectrum s = {diagonal, count, apart, origins, offsets};
  const int root = s.own();
  const bool is_last = root == count - 1;
  const double gap = is_last ? 2 * reach : s.pole_less_pole(root + 1, root);
  int origin = root, sign = 1;
  double x = gap / 2, near = 0x1p-400, far = x;  // distances from the origin
  for (int step = 0; __double_as_longlong(far) - __double_as_longlong(near) > 1; ++step) {
    const Terms lower(s, z, 0, root + 1, origin, sign * x), upper(s, z, root + 1, count, origin, sign * x);
    const double sum = 1 + lower.sum + upper.sum;
    if (!step && sum < 0 && !is_last) origin = root + 1, sign = -1;
    if (fabs(sum) <= 0x1p-53 * (1 - lower.sum + upper.sum)) break;
    (sign * sum < 0 ? near : far) = x;
    const double next = sign > 0 ? interpolated(x, gap, sum, lower.slope, upper.slope)
                                 : interpolated(x, gap, -sum, upper.slope, lower.slope);
    // No pole is nearer than the origin, so the next step would be the square of this one.
    if (fabs(next - x) <= 0x1p-28 * x) { x = next; break; }
    const Long between = __double_as_longlong(near) + (__double_as_longlong(far) - __double_as_longlong(near)) / 2;
    x = step < 16 && near < next && next < far ? next : __longlong_as_double(between);
  }
  origins[root] = origin, offsets[root] = sign * x;
}

// Löwner's formula for the z that has these roots. Each root is paired with the pole behind it, so
// that no factor but the last exceeds 1.
__global__ void fit_weights(const double* diagonal, int count, double apart, int* origins, double* offsets,
                            const double* z, double* weights) {
  const Spectrum s = {diagonal, count, apart, origins, offsets};
  const int pole = s.own();
  double square = 1;
  s.in_turns(0, count, [&](int j) {
    square *= s.pole_less_root(pole, j) / (j == count - 1 ? -1 : s.pole_less_pole(pole, j + (j >= pole)));
  });
  for (int step = 16; step; step /= 2) square *= __shfl_xor_sync(~0u, square, step);
  weights[pole] = copysign(sqrt(square), z[pole]);
}

// The `scales` are the reciprocals of the eigenvectors' lengths.
__global__ void find_lengths(const double* diagonal, int count, double apart, int* origins, double* offsets,
                             const double* weights, double* scales) {
  const Spectrum s = {diagonal, count, apart, origins, offsets};
  const int root = s.own();
  scales[root] = 1 / sqrt(Terms(s, weights, 0, count, origins[root], offsets[root]).slope);
}

// `part` is row-major. It gets some `rows` of `width` eigenvectors, from number `first` on.
template <typename Real>
__global__ void write_vectors(const double* diagonal, int count, double apart, int* origins, double* offsets,
                              const double* weights, const double* scales, const Long* rows, Long size,
                              int first, int width, Real* part) {
  const Spectrum s = {diagonal, count, apart, origins, offsets};
  const Long at = Long(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= size) return;
  const int pole = rows[at / width], root = first + at % width;
  part[at] = weights[pole] / s.pole_less_root(pole, root) * scales[root];
}
