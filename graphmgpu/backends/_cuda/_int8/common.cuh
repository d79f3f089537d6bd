// What the kernels of an emulated product share. docs/arithmetic.md has the scheme and its proof.
//
// A panel is some rows of A, or some columns of B taken as rows. A plane has one byte for each entry
// of a panel or of a product: its residue for one modulus, or its magnitude for the guard.
//
// Strassen's scheme cuts a matrix into `cuts` by `cuts` parts, which take its tiles of rows and its
// blocks of the inner dimension in turn. A plane of residues then has the shape of one part.
//
// The tables of the moduli and of Strassen's scheme are put before this text at compile time. So
// are MOST, which is the number of moduli, and USUAL_SINGLE and USUAL_DOUBLE, which are the fewest
// with which a row may be rounded. PARTS is 1 for real numbers, and 2 for complex ones.

using Long = long long;
using Byte = unsigned char;

constexpr int BLOCK = 128;       // a panel's planes are made in blocks of this side
constexpr int TILE = 2 * BLOCK;  // and a product's in tiles of this side

// Adding this rounds a number below 2^51 to an integer, and leaves that in the sum's low bits.
constexpr double ROUNDER = 0x1.8p52;
constexpr double BASE = 0x1p40;  // in which larger integers are written

// What a row or a column of the product needs if no number of moduli serves it.
constexpr int NO_PROOF = 61, OUT_OF_RANGE = 62, NOT_FINITE = 63;
constexpr int ZEROS = -(1 << 20);

// The survey of a panel: what the guard knows of each row. Its sizes are in the row's own unit,
// which is the step of its magnitudes, or its 2-norm in a normwise product. An unusable row counts
// as one of zeros.
struct Survey {
  Byte* memory;
  unsigned rows;

  __device__ Survey(Byte* memory, Long rows) : memory(memory), rows(rows) {}
  template <typename T>
  __device__ T& at(unsigned field, unsigned i) const { return *(T*)(memory + (4 * field * rows + unsigned(sizeof(T)) * i)); }

  // For each tile of a plane's rows, BLOCK bytes say which of its blocks have any residue but 0.
  __device__ Byte& occupied(Long place) const { return at<Byte>(0, place); }
  __device__ Byte& unusable(Long i) const { return at<Byte>(1, i); }  // 0, or the reason
  // Before any balancing, the row held only whole numbers that the dtype holds.
  __device__ Byte& whole(Long i) const { return at<Byte>(1, rows + i); }
  // The fewest moduli with which the row may be used.
  __device__ Byte& least(Long i) const { return at<Byte>(1, 2 * rows + i); }
  __device__ double& per_unit(Long i) const { return at<double>(2, i); }
  __device__ float& norm1(Long i) const { return at<float>(4, i); }
  // Its 2-norm over its 1-norm. The larger that is, the more rounding loses.
  __device__ float& peak(Long i) const { return at<float>(5, i); }
  // The row's 2-norm is below 2^exponent, and at least half of that. Or it is ZEROS.
  __device__ int& exponent(Long i) const { return at<int>(6, i); }
  // Of the real or the imaginary part of a complex row: its 1-norm, which is 0 only if all of the
  // part is, and its own unit, which may be far below the row's.
  __device__ float& part_norm1(int p, Long i) const { return at<float>(7 + p, i); }
  __device__ float& part_unit(int p, Long i) const { return at<float>(9 + p, i); }
  // For so many moduli, the row is multiplied by 2^shift, and rounding changes an entry by at most
  // `error`.
  __device__ int& shift(Long count, Long i) const { return at<int>(9 + 2 * count, i); }
  __device__ float& error(Long count, Long i) const { return at<float>(10 + 2 * count, i); }
};

// Where a row of a panel's part, or a row or a column of a product's part, lies in the whole.
__device__ inline unsigned uncut(unsigned index, int cut, int levels) {
  return ((index / TILE << levels) + cut) * TILE + index % TILE;
}

// A sum in Strassen's scheme is a pair of masks: of its terms, and of those that are subtracted.
struct Terms {
  unsigned long long remaining, negative;
  __device__ Terms(const unsigned long long (&masks)[2]) : remaining(masks[0]), negative(masks[1]) {}
  __device__ void advance() { remaining &= remaining - 1; }
  __device__ int index() const { return __ffsll(remaining) - 1; }
  __device__ int sign() const { return negative >> index() & 1 ? -1 : 1; }
};

// A tensor core leaves a thread two neighbours out of every eight columns. A product's planes keep
// each thread's 16 of 64 columns together, so that it can store them at once.
__device__ inline unsigned column_at(unsigned place) {
  return place & ~63u | (place & 14) << 2 | (place & 48) >> 3 | place & 1;
}

// A sum of products of residues, at most 2^30 in size, modulo the modulus with this number.
struct Modulo {
  unsigned modulus, bias, reciprocal, shift;
  __device__ Modulo(int at) : modulus(MODULI[at]), bias(BIASES[at]), reciprocal(RECIPROCALS[at]), shift(SHIFTS[at]) {}
  __device__ unsigned operator()(int sum) const {
    const unsigned positive = sum + bias;
    return positive - (__umulhi(positive, reciprocal) >> shift) * modulus;
  }
};

// A sum of products of magnitudes, rounded down to a float of 8 bits, of which 3 are its fraction.
struct Floored {
  __device__ unsigned operator()(int sum) const {
    return sum ? (__float_as_uint(__int2float_rz(sum)) >> 20) - (126 << 3) : 0;
  }
  __device__ static float value(unsigned code) {
    return code ? __uint_as_float((code + (126 << 3)) << 20) : 0;
  }
};

// Reads global memory at equal steps. The compiler would multiply in 64 bits for each address.
template <typename T>
struct Walk {
  const T* at;
  Long step_bytes;

  __device__ T next(bool exists = true) {
    __builtin_assume(__isGlobal(at));
    const T value = exists ? *at : T{};
    asm("add.s64 %0, %0, %1;" : "+l"(at) : "l"(step_bytes));
    return value;
  }
};

// The low bytes of four words as one.
__device__ inline unsigned packed(unsigned a, unsigned b, unsigned c, unsigned d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

__device__ inline double power_of_two(int exponent) {
  return __hiloint2double((1023 + exponent) << 20, 0);
}

template <typename Real>
struct alignas(PARTS * sizeof(Real)) Number {
  Real part[PARTS];
};
