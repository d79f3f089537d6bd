// ILU(0) and IC(0) in place, on CSR arrays with sorted columns, as backends/_sparse/_incomplete.py
// computes them on the host.
//
// One launch factors the `rows` of one level, with a warp for each. They read only rows of earlier
// levels, which earlier launches have finished, so no thread waits for another warp. `broken` gets
// the first row in which the factorization breaks down.

template <typename R> __device__ bool is_finite(R value) { return isfinite(value); }
template <typename R> __device__ bool is_finite(complex<R> value) {
  return isfinite(value.real()) && isfinite(value.imag());
}
template <typename R> __device__ R conjugate(R value) { return value; }
template <typename R> __device__ complex<R> conjugate(complex<R> value) { return conj(value); }
template <typename R> __device__ R real_part(R value) { return value; }
template <typename R> __device__ R real_part(complex<R> value) { return value.real(); }

// The entry from `first` to before `end` that has this column, or -1.
__device__ inline Offset find(const int* columns, Offset first, Offset end, int column) {
  while (first < end) {
    const Offset middle = first + (end - first) / 2;
    if (columns[middle] == column) return middle;
    if (columns[middle] < column) first = middle + 1; else end = middle;
  }
  return -1;
}

template <typename T>
__global__ void ilu0(const int* rows, int count, const Offset* starts, const int* columns, T* values,
                     const Offset* diagonal, int* broken) {
  if (thread_number() / 32 >= count) return;
  const int row = rows[thread_number() / 32], lane = threadIdx.x % 32;
  const Offset first = starts[row], own = diagonal[row], end = starts[row + 1];
  for (Offset entry = first; entry < own; ++entry) {
    const int above = columns[entry];
    const T multiple = values[entry] / values[diagonal[above]];
    __syncwarp();
    if (lane == 0) values[entry] = multiple;
    for (Offset other = diagonal[above] + 1 + lane; other < starts[above + 1]; other += 32)
      if (const Offset at = find(columns, entry + 1, end, columns[other]); at >= 0)
        values[at] -= multiple * values[other];
    __syncwarp();
  }
  for (Offset entry = first + lane; entry < end; entry += 32)
    if (!is_finite(values[entry]) || (entry == own && values[entry] == T(0))) atomicMin(broken, row);
}

// The arrays hold a lower triangle, which becomes L with A near L L^H.
template <typename T>
__global__ void ic0(const int* rows, int count, const Offset* starts, const int* columns, T* values,
                    const Offset* diagonal, int* broken) {
  if (thread_number() / 32 >= count) return;
  const int row = rows[thread_number() / 32], lane = threadIdx.x % 32;
  const Offset first = starts[row], own = diagonal[row];
  auto pivot = real_part(values[own]);
  for (Offset entry = first; entry < own; ++entry) {
    const int above = columns[entry];
    T sum = T(0);
    for (Offset other = starts[above] + lane; other < diagonal[above]; other += 32)
      if (const Offset at = find(columns, first, entry, columns[other]); at >= 0)
        sum += values[at] * conjugate(values[other]);
    for (int mask = 1; mask < 32; mask *= 2) sum += from_lane(sum, mask);
    const T value = (values[entry] - sum) / real_part(values[diagonal[above]]);
    pivot -= real_part(value * conjugate(value));
    __syncwarp();
    if (lane == 0) values[entry] = value;
    __syncwarp();
  }
  __syncwarp();
  if (lane == 0) {
    if (!(pivot > 0 && isfinite(pivot))) atomicMin(broken, row);
    values[own] = T(sqrt(pivot));
  }
}
