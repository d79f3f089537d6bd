// From a panel of floats to its survey, its magnitudes and its residues. Strides count entries.
//
// 128 threads take 16 rows of a block, each thread every eighth entry of one row. It stores its 16
// bytes together. That reorders the inner dimension, but alike in both operands.

constexpr int ROWS = 16, SHARE = 16, SLOTS = BLOCK / SHARE;
constexpr int SURVEY_TEAMS = 4;  // of 128 threads, which take turns along the same rows
constexpr double CLIP = 6;  // magnitudes are clipped at this multiple of their row's mean
// Between these, neither a row's sum of squares nor a product can leave the range of a double.
constexpr double SMALLEST = 0x1p-400, LARGEST = 0x1p400;
constexpr double LEAST_ENTRY = 0x1p-1000;  // balancing raises an entry that is not zero to this

using Entries = Number<double>[SHARE];

// Neighbouring threads read neighbouring entries, whichever way the panel lies in memory.
struct Place {
  unsigned i, slot;

  __device__ Place(Long stride, int group) {
    const int t = threadIdx.x % BLOCK;
    slot = stride == 1 ? t % SLOTS : t % 2 + t / 32 * 2;
    i = group * ROWS + (stride == 1 ? t / SLOTS : t / 2 % ROWS);
  }

  // cuBLAS takes plain rows. Our own product copies whole blocks into shared memory, so they are
  // stored as its tensor cores want them there, with the slots of each row swizzled.
  __device__ Long offset(unsigned block, unsigned blocks, bool tiled) const {
    if (!tiled) return (i * blocks + block) * BLOCK + slot * SHARE;
    return ((i / BLOCK * blocks + block) * BLOCK + i % BLOCK) * BLOCK + (slot ^ i % 8) * SHARE;
  }
};

template <typename Real>
struct Panel {
  const void* x;
  Long row_stride, stride, rows, depth;
  const double* scales;  // of its columns, if it is balanced

  // A thread's share of row i, from entry `first` on. The padding is zeros.
  __device__ void read(unsigned i, int first, int step, Entries& entries) const {
    using Entry = Number<Real>;
    Walk<Entry> walk{(const Entry*)x + i * row_stride + first * stride, step * stride * Long(sizeof(Entry))};
    const int length = i < rows ? depth - first : 0;
    Entry given[SHARE];
#pragma unroll
    for (int e = 0; e < SHARE; ++e) given[e] = walk.next(e * step < length);
#pragma unroll
    for (int e = 0; e < SHARE; ++e)
#pragma unroll
      for (int p = 0; p < PARTS; ++p) entries[e].part[p] = given[e].part[p];
    if (!scales) return;
#pragma unroll
    for (int e = 0; e < SHARE; ++e)
#pragma unroll
      for (int p = 0; p < PARTS; ++p)
        if (double& part = entries[e].part[p]; part != 0) {
          part *= scales[first + e * step];
          if (fabs(part) < LEAST_ENTRY) part = copysign(LEAST_ENTRY, part);
        }
  }
};

__device__ inline double size_of(Number<double> x) {
  const double first = x.part[0], last = x.part[PARTS - 1];
  return PARTS == 1 ? fabs(first) : sqrt(first * first + last * last);
}

// The value of the lowest bit that is set in x, which is positive.
__device__ inline double lowest_bit(double x) {
  const Long bits = __double_as_longlong(x);
  return bits << 12 ? x - __longlong_as_double(bits & (bits - 1)) : x;
}

struct Totals {
  double norm1, squares, largest_part, lowest_bit;
  int nonzeros;

  __device__ void add(double size) { norm1 += size, squares += size * size, nonzeros += size != 0; }
  // The unit of a row or a part, no entry of which is above `largest`.
  __device__ double unit(double largest, bool normwise) const {
    return normwise ? sqrt(squares) : fmin(CLIP * norm1 / nonzeros, largest) / 127;
  }
};

// The survey of a `balanced` row replaces that of the row as it was.
template <typename Real>
__device__ void conclude(const Survey& survey, Long i, Totals row, Long depth, bool normwise, bool balanced) {
  const double infinity = __longlong_as_double(0x7ffLL << 52), rounding = sqrt(double(PARTS)) / 2;
  const double largest = row.largest_part, norm2 = sqrt(row.squares);
  const bool finite = largest < infinity && row.norm1 == row.norm1;
  const bool ordinary = finite && SMALLEST <= largest && largest <= LARGEST;
  if (!balanced) survey.whole(i) = row.lowest_bit >= 1 && largest < (sizeof(Real) == 4 ? 0x1p24 : 0x1p53);
  const bool whole = survey.whole(i);
  const double per_unit = ordinary ? 1 / row.unit(2 * rounding * largest, normwise) : 0;
  survey.occupied(i) = 0;
  survey.unusable(i) = !finite ? NOT_FINITE : ordinary || !largest ? 0 : OUT_OF_RANGE;
  survey.per_unit(i) = per_unit;
  survey.norm1(i) = ordinary ? row.norm1 * per_unit : 0;
  survey.peak(i) = ordinary ? norm2 / row.norm1 : 0;
  survey.exponent(i) = ordinary ? ilogb(norm2) + 1 : ZEROS;
  int least = 1;
  for (int count = 1; count <= MOST; ++count) {
    const double room = ROOMS[count - 1] - rounding * sqrt(double(depth));
    const int shift = ordinary && room > 0 ? ilogb(room / norm2) : 0;
    const bool rounds = ordinary && row.lowest_bit * power_of_two(shift) < 1;
    const bool may_round = !whole && count >= (sizeof(Real) == 4 ? USUAL_SINGLE : USUAL_DOUBLE);
    if (rounds && !may_round || room <= 0) least = count + 1;
    survey.shift(count, i) = shift;
    survey.error(count, i) = rounds ? rounding * power_of_two(-shift) * per_unit : 0;
  }
  survey.least(i) = least;
}

// It follows `conclude`.
__device__ inline void conclude_part(const Survey& survey, int p, Long i, Totals part) {
  const double per_unit = survey.per_unit(i);
  const bool present = per_unit > 0 && part.nonzeros;
  survey.part_norm1(p, i) = present ? fmaxf(part.norm1 * per_unit, 0x1p-126f) : 0;
  survey.part_unit(p, i) = present ? __double2float_rz(part.unit(part.largest_part, false) * per_unit) : 0;
}

// The totals of a row, for the thread that has its share 0. All threads call this.
__device__ inline Totals gathered(Totals own, int share, int row) {
  __shared__ Totals shares[SURVEY_TEAMS * SLOTS][ROWS];
  shares[share][row] = own;
  __syncthreads();
  for (int at = 1; at < SURVEY_TEAMS * SLOTS && !share; ++at) {
    const Totals other = shares[at][row];
    own = {own.norm1 + other.norm1, own.squares + other.squares, fmax(own.largest_part, other.largest_part),
           fmin(own.lowest_bit, other.lowest_bit), own.nonzeros + other.nonzeros};
  }
  __syncthreads();
  return own;
}

template <typename Real>
__global__ void __launch_bounds__(SURVEY_TEAMS * BLOCK)
survey(const void* x, Long row_stride, Long stride, Long rows, Long depth, const double* scales,
       Byte* memory, Long normwise) {
  const Panel<Real> panel{x, row_stride, stride, rows, depth, scales};
  const Place place(stride, blockIdx.x);
  const int team = threadIdx.x / BLOCK;
  Totals own = {0, 0, 0, LARGEST, 0}, parts[PARTS] = {};
  for (int first = team * BLOCK; first < depth; first += SURVEY_TEAMS * BLOCK) {
    Entries entries;
    panel.read(place.i, first + place.slot, SLOTS, entries);
#pragma unroll
    for (int e = 0; e < SHARE; ++e) {
      own.add(size_of(entries[e]));
#pragma unroll
      for (int p = 0; p < PARTS; ++p) {
        const double part = fabs(entries[e].part[p]), bit = lowest_bit(part);
        if constexpr (PARTS == 2) parts[p].add(part);
        if (part > parts[p].largest_part) parts[p].largest_part = part;
        if (part > 0 && bit < own.lowest_bit) own.lowest_bit = bit;
      }
    }
  }
  own.largest_part = fmax(parts[0].largest_part, parts[PARTS - 1].largest_part);
  const Survey found{memory, Long(gridDim.x) * ROWS};
  const int share = team * SLOTS + place.slot, row = place.i % ROWS;
  own = gathered(own, share, row);
  if (!share) conclude<Real>(found, place.i, own, depth, normwise, scales);
  if constexpr (PARTS == 2) {
#pragma unroll
    for (int p = 0; p < PARTS; ++p) {
      const Totals part = gathered(parts[p], share, row);
      if (!share) conclude_part(found, p, place.i, part);
    }
  }
}

// The grid's second axis runs along the panel's memory, and its third across.
struct Position {
  unsigned group, groups, block, blocks;
  __device__ Position(Long stride)
      : group(stride == 1 ? blockIdx.z : blockIdx.y), groups(stride == 1 ? gridDim.z : gridDim.y),
        block(stride == 1 ? blockIdx.y : blockIdx.z), blocks(stride == 1 ? gridDim.y : gridDim.z) {}
  __device__ Long plane_bytes() const { return groups * ROWS * blocks * BLOCK; }
};

// Nothing reads a plane until it has long left the cache, so it should not push out the panel.
__device__ inline void store(Byte* to, const unsigned (&b)[SHARE]) {
  __stcs((uint4*)to, uint4{packed(b[0], b[1], b[2], b[3]), packed(b[4], b[5], b[6], b[7]),
                           packed(b[8], b[9], b[10], b[11]), packed(b[12], b[13], b[14], b[15])});
}

// Each entry's size in its row's steps, rounded down to 7 bits. One run of eight entries in
// `spacing` is taken. A complex panel has two more planes, of its parts in their own steps.
template <typename Real>
__global__ void __launch_bounds__(BLOCK)
magnitudes(const void* x, Long row_stride, Long stride, Long rows, Long depth, const double* scales,
           Byte* memory, Byte* plane, Long tiled, Long spacing) {
  const Panel<Real> panel{x, row_stride, stride, rows, depth, scales};
  const Position at(stride);
  const Place place(stride, at.group);
  const Survey survey{memory, at.groups * ROWS};
  const double per_unit = survey.per_unit(place.i);
  Entries entries;
  panel.read(place.i, at.block * BLOCK * spacing + place.slot, SLOTS * spacing, entries);
  unsigned bytes[SHARE];
#pragma unroll
  for (int e = 0; e < SHARE; ++e) bytes[e] = min(127u, __double2uint_rz(size_of(entries[e]) * per_unit));
  store(plane += place.offset(at.block, at.blocks, tiled), bytes);
  if constexpr (PARTS == 2) {
#pragma unroll
    for (int p = 0; p < PARTS; ++p) {
      const double unit = survey.part_unit(p, place.i), per_step = unit > 0 ? per_unit / unit : 0;
#pragma unroll
      for (int e = 0; e < SHARE; ++e)
        bytes[e] = min(127u, __double2uint_rz(fabs(entries[e].part[p]) * per_step));
      store(plane += at.plane_bytes(), bytes);
    }
  }
}

// The residues of the scaled and rounded entries, for the `given` number of moduli. If that is 0,
// the guard has just left it in `decided`. There is nothing to do if it is 0 there too, or if the planes are
// `present` already.
//
// The grid's first axis has the products of Strassen's scheme, for each of which a modulus has a
// plane of a sum of parts. `side` says whether those are the sums of the left or the right operand.
// A complex sum has two planes, with each square root of -1 in the place of i.
template <typename Real>
__global__ void __launch_bounds__(BLOCK)
residues(const void* x, Long row_stride, Long stride, Long rows, Long depth, const double* scales,
         Byte* memory, Byte* planes, Long tiled, Long cutting, Long side, Long given, const int* decided,
         Long present) {
  const int levels = cutting, count = given ? given : *decided;
  if (!count || count == present) return;
  const Panel<Real> panel{x, row_stride, stride, rows, depth, scales};
  const Position at(stride);
  const Place place(stride, at.group);
  const Survey survey{memory, at.groups * ROWS << levels};

  // Each part of each integer is high * BASE + low. Those of a real float need no high digit.
  constexpr bool IS_WIDE = sizeof(Number<Real>) > 4;
  double high[SHARE][PARTS] = {}, low[SHARE][PARTS] = {};
#pragma unroll 1
  for (Terms term(OPERAND_TERMS[levels][side][blockIdx.x]); term.remaining; term.advance()) {
    const unsigned i = uncut(place.i, term.index() >> levels, levels);
    const int block = (at.block << levels) + (term.index() & (1 << levels) - 1);
    const double scale = term.sign() * power_of_two(survey.shift(count, i));
    const bool unusable = survey.unusable(i);
    Entries entries;
    panel.read(i, block * BLOCK + place.slot, SLOTS, entries);
    if (unusable) continue;
#pragma unroll
    for (int e = 0; e < SHARE; ++e)
#pragma unroll
      for (int p = 0; p < PARTS; ++p) {
        const double upper = IS_WIDE ? fma(entries[e].part[p], scale * (1 / BASE), ROUNDER) - ROUNDER : 0;
        if constexpr (IS_WIDE) high[e][p] += upper;
        low[e][p] += fma(entries[e].part[p], scale, fma(upper, -BASE, ROUNDER)) - ROUNDER;
      }
  }
  // A residue's byte follows from the last byte of each of these digits, and that of a quotient.
  unsigned last_bytes[SHARE];
  bool any = false;
#pragma unroll
  for (int e = 0; e < SHARE; ++e) {
    unsigned digits[4] = {};
#pragma unroll
    for (int p = 0; p < PARTS; ++p) {
      digits[2 * p] = __double2loint(low[e][p] + ROUNDER);
      digits[2 * p + 1] = __double2loint(high[e][p] + ROUNDER);
      any |= __double2hiint(low[e][p]) | __double2hiint(high[e][p]);
    }
    last_bytes[e] = IS_WIDE ? packed(digits[0], digits[1], digits[2], digits[3]) : digits[0];
  }
  if (__any_sync(~0u, any) && threadIdx.x % 32 == 0) survey.occupied(place.i / TILE * BLOCK + at.block) = 1;

  planes += blockIdx.x * PARTS * at.plane_bytes() + place.offset(at.block, at.blocks, tiled);
#pragma unroll 1
  for (int m = 0; m < count; ++m, planes += gridDim.x * PARTS * at.plane_bytes())
#pragma unroll
    for (int root = 0; root < PARTS; ++root) {
      // The four bytes are what each digit counts for, modulo this modulus.
      const unsigned negated = NEGATED_MODULI[m], values = DIGIT_VALUES[m][root];
      const double inverse = INVERSES[m], base = values >> 8 & 255;
      const double imaginary = values >> 16 & 255, imaginary_base = values >> 24;
      unsigned bytes[SHARE];
#pragma unroll
      for (int e = 0; e < SHARE; ++e) {
        double sum = IS_WIDE ? fma(high[e][0], base, low[e][0]) : low[e][0];
        if constexpr (PARTS == 2) sum = fma(high[e][PARTS - 1], imaginary_base, fma(low[e][PARTS - 1], imaginary, sum));
        const unsigned quotient = __double2loint(fma(sum, inverse, ROUNDER));
        bytes[e] = IS_WIDE ? __dp4a(last_bytes[e], values, quotient * negated) : quotient * negated + last_bytes[e];
      }
      store(planes + root * at.plane_bytes(), bytes);
    }
}
