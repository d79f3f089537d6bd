// order[i] is the row that is in place i after getrf's swaps. Pivots count from 1.
//
// Swap k exchanges place k with a later one, so place i is final after swap i. Each thread follows
// its place back from there through the earlier swaps. The stride counts elements.

template <typename T>
__global__ void row_order(int* __restrict__ order, const T* __restrict__ pivots, long long stride,
                          int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int place = min(max(int(pivots[i * stride]), i + 1), n);  // NaNs can put a pivot out of range
#pragma unroll 16
  for (int k = i - 1; k >= 0; --k)
    if (int(pivots[k * stride]) == place) place = k + 1;
  order[i] = place - 1;
}
