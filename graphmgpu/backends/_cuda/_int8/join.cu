// c = alpha * (the product whose residues are in `planes`) + beta * c, for a band of the product that
// starts at row `top` and column `left`. The Chinese remainder theorem gives each integer as a sum of
// residues times weights, less a multiple of P. That is exact in digits of 40 bits.

constexpr int THREADS = 256, SPAN = 4 * THREADS;  // a block of threads takes so much of one row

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
template <int DIGITS, int LIMIT>
__device__ void integers(const unsigned* words, Long plane, int products, Terms term, int count, int part,
                         double (&found)[4]) {
  // A word holds two sums. Each starts from a multiple of its modulus, and so stays positive.
  const bool is_sum = PARTS == 2 || products > 1;
  unsigned sums[LIMIT][2];
#pragma unroll
  for (int m = 0; m < LIMIT; ++m) sums[m][0] = sums[m][1] = is_sum ? 16 * MODULI[m] * 0x10001 : 0;
#pragma unroll 1
  for (; term.remaining; term.advance()) {
    unsigned loaded[LIMIT][PARTS];
    const unsigned* from = words + term.index() * PARTS * plane;
#pragma unroll
    for (int m = 0; m < LIMIT; ++m, from += products * PARTS * plane)
#pragma unroll
      for (int root = 0; root < PARTS; ++root) loaded[m][root] = m < count ? from[root * plane] : 0;
#pragma unroll
    for (int m = 0; m < LIMIT; ++m)
#pragma unroll
      for (int root = 0; root < PARTS; ++root) {
        const int sign = root && part ? -term.sign() : term.sign();
        sums[m][0] += sign * __byte_perm(loaded[m][root], 0, 0x4140);
        sums[m][1] += sign * __byte_perm(loaded[m][root], 0, 0x4342);
      }
  }

  double digits[4][DIGITS] = {};
#pragma unroll
  for (int m = 0; m < LIMIT; ++m) {
    if (m >= count) break;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      unsigned residue = e % 2 ? sums[m][e / 2] >> 16 : sums[m][e / 2] & 0xffff;
      if (is_sum) residue -= __umulhi(residue, SHORT_RECIPROCALS[m]) * MODULI[m];
      const double wide = __hiloint2double(0x43300000, residue) - 0x1p52;
#pragma unroll
      for (int d = 0; d < DIGITS; ++d) digits[e][d] = fma(wide, WEIGHTS[count - 1][part][m][d], digits[e][d]);
    }
  }
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const double multiple = nearest(value_of(digits[e]), INVERSE_PRODUCTS[count - 1]);
#pragma unroll
    for (int d = 0; d < DIGITS; ++d) digits[e][d] = fma(-multiple, PRODUCT_DIGITS[count - 1][d], digits[e][d]);
#pragma unroll
    for (int d = 0; d + 1 < DIGITS; ++d) {  // so that no lower digit can cancel a higher one
      const double carry = nearest(digits[e][d], 1 / BASE);
      digits[e][d] = fma(carry, -BASE, digits[e][d]);
      digits[e][d + 1] += carry;
    }
    found[e] = value_of(digits[e]);
  }
}

// So many digits serve for up to LIMIT moduli. The grid's first axis has the parts of the product in
// Strassen's scheme, its second their columns and its third their rows. Rows and columns whose
// `needs` are above the `count` of moduli stay as they are.
template <typename Real, int DIGITS, int LIMIT>
__global__ void __launch_bounds__(THREADS, PARTS == 1 && DIGITS < 4 ? 3 : 2)
join(const unsigned* planes, Long plane_bytes, Long pitch, Long levels, Long products, Long count,
     Byte* a_memory, Long a_rows, Byte* b_memory, Long b_rows, const Byte* needs, Long top, Long left,
     Number<Real>* c, Long c_pitch, Long height, Long width, double alpha, double alpha_imaginary,
     double beta, double beta_imaginary) {
  __shared__ double by_column[PARTS][SPAN];
  const Survey a{a_memory, a_rows}, b{b_memory, b_rows};
  const Long start = Long(blockIdx.y) * SPAN, i = top + uncut(blockIdx.z, blockIdx.x >> levels, levels);
  if (i >= height || needs && needs[i] > count) return;
  c += i * c_pitch;

  Number<Real> before[4] = {};
  int columns[4], shifts[4] = {};
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int j = left + uncut(start + e * THREADS + threadIdx.x, blockIdx.x % (1 << levels), levels);
    const bool is_made = start + e * THREADS < pitch && j < width && !(needs && needs[a_rows + j] > count);
    columns[e] = is_made ? j : -1;
    if (is_made) shifts[e] = a.shift(count, i) + b.shift(count, j);
    if (is_made && (beta || beta_imaginary)) before[e] = c[j];
  }

  if (const Long place = start + 4 * threadIdx.x; place < pitch)
#pragma unroll 1
    for (int part = 0; part < PARTS; ++part) {
      double found[4];
      integers<DIGITS, LIMIT>(planes + (blockIdx.z * pitch + place) / 4, plane_bytes / 4, products,
                              RESULT_TERMS[levels][blockIdx.x], count, part, found);
#pragma unroll
      for (int e = 0; e < 4; ++e) by_column[part][column_at(4 * threadIdx.x + e)] = found[e];
    }
  __syncthreads();

#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (columns[e] < 0) continue;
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
    c[columns[e]] = after;
  }
}
