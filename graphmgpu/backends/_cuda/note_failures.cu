// cuSOLVER's Cholesky can report success though a pivot was not positive. Its factor's diagonal
// then shows that. `statuses` has 0 for each matrix of a stack, or the row at which it failed,
// counted from 1.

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
