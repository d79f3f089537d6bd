// c = alpha * (the product whose residues are in `planes`) + beta * c, for a band of the product that
// starts at row `top` and column `left`. The Chinese remainder theorem gives each integer as a sum of
// residues times weights, less a multiple of P. That is exact in digits of 40 bits.

constexpr int THREADS = TILE, SPAN = 4 * THREADS;  // a block of threads takes so much of one row

template <int DIGITS>
__device__ double value_of(const double (&digits)[DIGITS]) {
  double value = digits[DIGITS - 1];
#pragma unroll
  for (int d = DIGITS - 2; d >= 0; --d) value = fma(value, BASE, digits[d]);
  return value;
}

__device__ inline double nearest(double x, double factor) { return fma(x, factor, ROUNDER) - ROUNDER; }

// The four integers that one word of each plane stands for. Their residues are a sum of Strassen's
// products. Those of a complex number's real part are the sum of its two planes, and those of its
// imaginary part the difference, each but for a factor that the weights include.
template <int COUNT, int DIGITS, bool IS_SUM>
__device__ void integers(const unsigned* words, unsigned plane, unsigned products, Terms term, int part,
                         double (&found)[4]) {
  // A word holds two sums. Each starts from a multiple of its modulus, and so stays positive.
  unsigned sums[COUNT][2];
#pragma unroll
  for (int m = 0; m < COUNT; ++m) sums[m][0] = sums[m][1] = IS_SUM ? 16 * MODULI[m] * 0x10001 : 0;
#pragma unroll 1
  do {
#pragma unroll
    for (int root = 0; root < PARTS; ++root) {
      Walk<unsigned> walk{words + (term.index() * PARTS + root) * plane, 4LL * products * PARTS * plane};
      unsigned loaded[COUNT];
#pragma unroll
      for (int m = 0; m < COUNT; ++m) loaded[m] = walk.next();
      const int sign = !IS_SUM ? 1 : root && part ? -term.sign() : term.sign();
#pragma unroll
      for (int m = 0; m < COUNT; ++m) {
        sums[m][0] += sign * __byte_perm(loaded[m], 0, 0x4140);
        sums[m][1] += sign * __byte_perm(loaded[m], 0, 0x4342);
      }
    }
    term.advance();
  } while (IS_SUM && term.remaining);

  double digits[4][DIGITS] = {};
#pragma unroll
  for (int m = 0; m < COUNT; ++m) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      unsigned residue = e % 2 ? sums[m][e / 2] >> 16 : sums[m][e / 2] & 0xffff;
      if (IS_SUM) residue -= __umulhi(residue, SHORT_RECIPROCALS[m]) * MODULI[m];
      const double wide = __hiloint2double(0x43300000, residue) - 0x1p52;
#pragma unroll
      for (int d = 0; d < DIGITS; ++d) digits[e][d] = fma(wide, WEIGHTS[COUNT - 1][part][m][d], digits[e][d]);
    }
  }
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const double multiple = nearest(value_of(digits[e]), INVERSE_PRODUCTS[COUNT - 1]);
#pragma unroll
    for (int d = 0; d < DIGITS; ++d) digits[e][d] = fma(-multiple, PRODUCT_DIGITS[COUNT - 1][d], digits[e][d]);
#pragma unroll
    for (int d = 0; d + 1 < DIGITS; ++d) {  // so that no lower digit can cancel a higher one
      const double carry = nearest(digits[e][d], 1 / BASE);
      digits[e][d] = fma(carry, -BASE, digits[e][d]);
      digits[e][d + 1] += carry;
    }
    found[e] = value_of(digits[e]);
  }
}

// The grid's first axis has the parts of the product in Strassen's scheme, its second their columns
// and its third their rows. Rows and columns that need more than COUNT moduli stay as they are.
template <typename Real, int COUNT, int DIGITS>
__global__ void __launch_bounds__(THREADS, PARTS == 1 ? 3 : 2)
join(const unsigned* planes, Long plane_bytes, Long pitch, Long levels, Long products,
     Byte* a_memory, Long a_rows, Byte* b_memory, Long b_rows, const Byte* needs, Long top, Long left,
     Number<Real>* c, Long c_pitch, Long height, Long width, double alpha, double alpha_imaginary,
     double beta, double beta_imaginary) {
  __shared__ double by_column[PARTS][SPAN];
  const Survey a{a_memory, a_rows}, b{b_memory, b_rows};
  const unsigned start = blockIdx.y * SPAN, i = top + uncut(blockIdx.z, blockIdx.x >> levels, levels);
  if (i >= height || needs && needs[i] > COUNT) return;
  c += i * c_pitch;

  // A thread writes one column in each of four tiles.
  const int first = left + uncut(start, blockIdx.x & (1 << levels) - 1, levels) + threadIdx.x;
  const int apart = TILE << levels, end = min(width, left + (pitch << levels));
  const auto column = [&](int e) { return first + e * apart; };
  const bool adds = beta || beta_imaginary;
#pragma unroll
  for (int e = 0; e < 4; ++e)  // holding the entries meanwhile would take too many registers
    if (adds && column(e) < end) asm volatile("prefetch.global.L2 [%0];" :: "l"(c + column(e)));

  if (const unsigned place = start + 4 * threadIdx.x; place < pitch)
#pragma unroll 1
    for (int part = 0; part < PARTS; ++part) {
      double found[4];
      const unsigned* words = planes + (blockIdx.z * unsigned(pitch) + place) / 4;
      const Terms terms = RESULT_TERMS[levels][blockIdx.x];
      if (PARTS == 2 || levels) integers<COUNT, DIGITS, true>(words, plane_bytes >> 2, products, terms, part, found);
      else integers<COUNT, DIGITS, false>(words, plane_bytes >> 2, products, terms, part, found);
#pragma unroll
      for (int e = 0; e < 4; ++e) by_column[part][column_at(4 * threadIdx.x + e)] = found[e];
    }

  Number<Real> before[4] = {};
  int shifts[4] = {};
  bool is_made[4];
  const int row_shift = a.shift(COUNT, i), *column_shifts = &b.shift(COUNT, 0);
#pragma unroll
  for (int e = 0; e < 4; ++e) is_made[e] = column(e) < end;
  if (needs)
#pragma unroll
    for (int e = 0; e < 4; ++e) is_made[e] = is_made[e] && needs[a.rows + column(e)] <= COUNT;
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (is_made[e]) shifts[e] = row_shift + column_shifts[column(e)];
    if (is_made[e] && adds) before[e] = c[column(e)];
  }
  __syncthreads();

#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (!is_made[e]) continue;
    const int at = e * THREADS + threadIdx.x;
    const double scale = power_of_two(-shifts[e]);
    Number<Real> after;
#pragma unroll
    for (int p = 0; p < PARTS; ++p) {
      double sum = fma(alpha, by_column[p][at] * scale, beta * double(before[e].part[p]));
      if constexpr (PARTS == 2) {
        const double sign = p ? 1 : -1;
        if (alpha_imaginary) sum = fma(sign * alpha_imaginary, by_column[1 - p][at] * scale, sum);
        if (beta_imaginary) sum = fma(sign * beta_imaginary, double(before[e].part[1 - p]), sum);
      }
      after.part[p] = sum;
    }
    c[column(e)] = after;
  }
}
