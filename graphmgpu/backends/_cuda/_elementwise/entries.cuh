// How the generated code of a chain reads its arguments. It defines these before this file:
// KEPT_AXES, LOOPED_AXES, ARRAYS and NUMBERS.
//
// The entries of a tile are numbered by two indices. A thread has one `kept` index, and takes
// several `looped` ones. Each index runs in row-major order over its own axes of the tile.

using Index = long long;
constexpr int AXES = KEPT_AXES + LOOPED_AXES;

struct Array {
  char* data;
  Index strides[AXES];  // in bytes, and 0 along an axis that is broadcast
};

struct alignas(16) Number {
  Index bytes[2];
};

struct Arguments {
  Number numbers[NUMBERS];
  Index extents[AXES];
  Array arrays[ARRAYS];  // the last is the result
};

struct Position {
  Index along[AXES];

  __device__ Position(const Arguments& arguments, Index kept, Index looped) {
    unravel<0, KEPT_AXES>(arguments, kept);
    unravel<KEPT_AXES, AXES>(arguments, looped);
  }

  template <int FIRST, int END>
  __device__ void unravel(const Arguments& arguments, unsigned long long index) {
#pragma unroll
    for (int axis = END - 1; axis > FIRST; --axis) {
      const unsigned long long quotient = index / arguments.extents[axis];
      along[axis] = index - quotient * arguments.extents[axis];
      index = quotient;
    }
    along[FIRST] = index;
  }

  template <typename T>
  __device__ T& in(const Array& array) const {
    Index offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) offset += along[axis] * array.strides[axis];
    return *reinterpret_cast<T*>(array.data + offset);
  }
};

template <typename T>
__device__ T number(const Number& slot) {
  return *reinterpret_cast<const T*>(slot.bytes);
}

// As NumPy's astype.
template <typename To>
struct Conversion {
  template <typename From>
  __device__ static To of(From x) { return static_cast<To>(x); }
  template <typename R>
  __device__ static To of(complex<R> x) { return static_cast<To>(x.real()); }
};

template <>
struct Conversion<bool> {
  template <typename From>
  __device__ static bool of(From x) { return x != From(0); }
};

template <typename R>
struct Conversion<complex<R>> {
  template <typename From>
  __device__ static complex<R> of(From x) { return complex<R>(static_cast<R>(x), 0); }
  template <typename S>
  __device__ static complex<R> of(complex<S> x) { return complex<R>(x.real(), x.imag()); }
};

template <typename To, typename From>
__device__ To convert(From x) {
  return Conversion<To>::of(x);
}

template <typename R>
__device__ R real_product(R a, R b) { return a * b; }
template <typename R>
__device__ R real_product(complex<R> a, complex<R> b) { return a.real() * b.real() + a.imag() * b.imag(); }

// A struct for a reduction with several fields is made `of` an entry, of an entry under a mask, or
// `from` the fields of a set. It is merged `with` another, and gives each `field`.

// The count and the sum of a set.
template <typename T>
struct Tally {
  T count, sum;

  __device__ static Tally from(T count, T sum) { return {count, sum}; }
  __device__ static Tally of(T x, T mask) { return {mask, x}; }  // x is 0 where the mask is
  __device__ Tally with(const Tally& other) const { return {count + other.count, sum + other.sum}; }
  __device__ T field(int at) const { return at == 0 ? count : sum; }
};

// The count, the mean and the sum of squared deviations of a set, which are merged by the formulas
// of Chan, Golub and LeVeque (1979). The mean is kept as its distance from one member, `origin`, so
// that data far from zero loses no digits.
template <typename T>
struct Moments {
  using Real = decltype(real_product(T(), T()));
  T origin, mean;
  Real count, squares;

  __device__ static Moments from(T count, T mean, T squares) {
    return {mean, T(0), convert<Real>(count), convert<Real>(squares)};
  }

  // As in NumPy, an infinite entry makes the variance NaN.
  __device__ static Moments of(T x) { return {x, T(0), 1, real_product(x - x, x - x)}; }

  __device__ static Moments of(T x, T mask) { return mask != T(0) ? of(x) : from(T(0), T(0), T(0)); }

  __device__ Moments with(const Moments& other) const {
    if (count == 0) return other;
    if (other.count == 0) return *this;
    const Real total = count + other.count, share = other.count / total;
    const T step = (other.origin - origin) + (other.mean - mean);
    const Real sum = squares + other.squares + real_product(step * (count * share), step);
    // An overflow leaves the sum infinite. In the mean, it would turn the next sum into NaN.
    return {origin, isinf(sum) ? T(0) : mean + step * share, total, sum};
  }

  __device__ T field(int at) const { return at == 0 ? T(count) : at == 1 ? origin + mean : T(squares); }
};
