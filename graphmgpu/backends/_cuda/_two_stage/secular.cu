// The eigenpairs of D + z z^T, for an ascending diagonal D (Gu and Eisenstat, 1995).
//
// The eigenvalues are the roots of the secular equation 1 + sum(z[i]² / (D[i] - x)) = 0. One lies
// above each pole D[i], and below the next. A root is kept as an offset from the nearer of those, so
// its distance from any pole is accurate. z is then fitted to the roots as they were computed, which
// makes the vectors z[i] / (D[i] - x) orthogonal however close the roots are.
//
// Pole i is taken as D[i] + i `apart`, for an `apart` far below a rounding error. So no two poles are
// equal, and none have to be deflated by rotations.

using Long = long long;

constexpr int LANES = 8;  // threads that share a sum or a product

struct Spectrum {
  const double* diagonal;
  int count;
  double apart;
  int* origins;
  double* offsets;

  __device__ double pole_less_pole(int i, int j) const { return diagonal[i] - diagonal[j] + (i - j) * apart; }
  __device__ double pole_less_root(int i, int j) const { return pole_less_pole(i, origins[j]) - offsets[j]; }

  // The root or pole that this thread works for. Spare threads repeat the last, and so can shuffle.
  __device__ int own() const { return min(int((blockIdx.x * blockDim.x + threadIdx.x) / LANES), count - 1); }

  template <typename Term, typename Combine>
  __device__ double fold(double x, Term term, Combine combine) const {
#pragma unroll 4
    for (int i = threadIdx.x % LANES; i < count; i += LANES) x = combine(x, term(i));
    for (int step = LANES / 2; step; step /= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
    return x;
  }
  template <typename Term>
  __device__ double sum(Term term) const { return fold(0, term, [](double x, double y) { return x + y; }); }
};

// The last root is less than `reach` above its pole. Bisection on the bits of an offset always takes
// the same steps, and ends at neighbouring doubles.
__global__ void find_roots(const double* diagonal, int count, double apart, int* origins, double* offsets,
                           const double* z, double reach) {
  const Spectrum s = {diagonal, count, apart, origins, offsets};
  const int root = s.own();
  const auto is_below_root = [&](int origin, double offset) {
    return s.sum([&](int i) { return z[i] * z[i] / (s.pole_less_pole(i, origin) - offset); }) < -1;
  };
  const bool is_last = root == count - 1;
  const double middle = is_last ? reach : s.pole_less_pole(root + 1, root) / 2;
  const bool from_above = is_below_root(root, middle) && !is_last;
  const int origin = root + from_above, sign = from_above ? -1 : 1;
  Long near = __double_as_longlong(0x1p-400), far = __double_as_longlong(middle);
  for (int step = 0; step < 61; ++step) {
    const Long between = near + (far - near) / 2;
    if (is_below_root(origin, sign * __longlong_as_double(between)) != from_above) near = between;
    else far = between;
  }
  origins[root] = origin, offsets[root] = sign * __longlong_as_double(far);
}

// Löwner's formula for the z that has these roots. Each root is paired with the pole behind it, so
// that no factor but the last exceeds 1.
__global__ void fit_weights(const double* diagonal, int count, double apart, int* origins, double* offsets,
                            const double* z, double* weights) {
  const Spectrum s = {diagonal, count, apart, origins, offsets};
  const int pole = s.own();
  const auto factor = [&](int j) {
    return s.pole_less_root(pole, j) / (j == count - 1 ? -1 : s.pole_less_pole(pole, j + (j >= pole)));
  };
  weights[pole] = copysign(sqrt(s.fold(1, factor, [](double x, double y) { return x * y; })), z[pole]);
}

// The `scales` are the reciprocals of the eigenvectors' lengths.
__global__ void find_lengths(const double* diagonal, int count, double apart, int* origins, double* offsets,
                             const double* weights, double* scales) {
  const Spectrum s = {diagonal, count, apart, origins, offsets};
  const int root = s.own();
  scales[root] = 1 / sqrt(s.sum([&](int i) {
    const double entry = weights[i] / s.pole_less_root(i, root);
    return entry * entry;
  }));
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
