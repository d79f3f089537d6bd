// If a pivot in the last row of one of its blocks is not positive, cuSOLVER's Cholesky reports the
// next row, or success if there is none. The factor's diagonal shows the true row. `statuses` has
// 0 for each matrix of a stack, or the row at which it failed, counted from 1.

template <typename T>
__global__ void note_failures(const T* diagonals, long long to_next_matrix, long long to_next_row,
                              int* statuses, long long count, int n) {
  const long long at = blockIdx.x * static_cast<long long>(blockDim.x) + threadIdx.x;
  const long long matrix = at / n;
  const int row = at % n;
  if (matrix >= count || diagonals[matrix * to_next_matrix + row * to_next_row] > 0) return;
  atomicCAS(statuses + matrix, 0, row + 1);
  atomicMin(statuses + matrix, row + 1);
}
