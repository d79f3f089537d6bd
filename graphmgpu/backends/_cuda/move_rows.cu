// target[to[i]] = source[from[i]] for each block i. A null index is i itself. Strides count elements.

#include <cupy/complex.cuh>

template <typename T>
__global__ void move_rows(T* __restrict__ target, long long target_row, long long target_column,
                          const T* __restrict__ source, long long source_row,
                          long long source_column, const int* to, const int* from, int width) {
  target += (to ? to[blockIdx.x] : blockIdx.x) * target_row;
  source += (from ? from[blockIdx.x] : blockIdx.x) * source_row;
#pragma unroll 4
  for (int j = threadIdx.x; j < width; j += blockDim.x)
    target[j * target_column] = source[j * source_column];
}
