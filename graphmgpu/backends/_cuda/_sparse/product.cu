// c = a b for a CSR matrix a, and dense row-major b and c.
//
// A row gets `team` threads: `across` of them side by side over the columns, and as many such
// groups as fit over its entries. Both are powers of two, and at most a warp. The grid's
// second axis shares out the columns, for a matrix whose rows alone would not fill the device.
//
// A few long rows would keep their teams busy long after all others have ended. So their pieces,
// as _slices.py cuts them, may be multiplied first. Such a row then only adds up `of_pieces`.

// A row of c is the sum of `term(i, column)` for i below `count`. The whole warp must call this.
// A thread has so many `Loads` in flight.
template <int Loads, typename T, typename Term>
__device__ void sum_row(Term term, Offset count, T* row, int width, int team, int across) {
  const int member = threadIdx.x % team;
  for (int left = blockIdx.y * across; left < width; left += gridDim.y * across) {
    const int column = left + member % across;
    T sum = T(0);
    if (column < width) {
#pragma unroll Loads
      for (Offset i = member / across; i < count; i += team / across) sum += term(i, column);
    }
    for (int mask = across; mask < team; mask *= 2) sum += from_lane(sum, mask);
    if (row && column < width && member < across) row[column] = sum;
  }
}

template <typename T>
__global__ void multiply(const Offset* starts, const int* columns, const T* values, const T* b, T* c,
                         const T* of_pieces, int has_pieces, int height, int width, int team,
                         int across) {
  const Offset row = thread_number() / team;
  const Offset first = row < height ? starts[row] : 0;
  const Offset length = row < height ? starts[row + 1] - first : 0;
  const bool is_long = has_pieces && length > LONG;
  const auto term = [&](Offset i, int column) {
    return is_long ? of_pieces[(first / (LONG / 2) + i) * width + column]
                   : values[first + i] * b[Offset(columns[first + i]) * width + column];
  };
  sum_row<4>(term, is_long ? (length - 1) / LONG + 1 : length,
             row < height ? c + row * width : nullptr, width, team, across);
}

// A warp for each piece.
template <typename T>
__global__ void multiply_pieces(const Offset* pieces, const int* columns, const T* values,
                                const T* b, T* of_pieces, int count, int width, int across) {
  if (thread_number() / 32 >= count) return;
  const Offset* piece = pieces + 3 * (thread_number() / 32);
  const Offset first = piece[0];
  const auto term = [&](Offset i, int column) {
    return values[first + i] * b[Offset(columns[first + i]) * width + column];
  };
  sum_row<16>(term, piece[1], of_pieces + piece[2] * width, width, 32, across);
}
