// Fills the strict lower triangle of a square matrix from its upper one. Strides count elements.

#include <cupy/complex.cuh>

constexpr int SIDE = 32, ROWS = 8;  // of a block's tile, and of its threads
enum Mode { ZERO, SYMMETRIC, HERMITIAN };

template <typename R> __device__ R conjugated(R value) { return value; }
template <typename R> __device__ complex<R> conjugated(complex<R> value) { return conj(value); }
template <typename R> __device__ R real_part(R value) { return value; }
template <typename R> __device__ complex<R> real_part(complex<R> value) { return value.real(); }

template <typename T>
__global__ void mirror(T* a, long long row, long long column, int n, int mode) {
  __shared__ __align__(16) char memory[SIDE * (SIDE + 1) * sizeof(T)];
  auto tile = reinterpret_cast<T(*)[SIDE + 1]>(memory);
  const int top = blockIdx.y * SIDE, left = blockIdx.x * SIDE;
  if (top > left) return;

  // Neighbouring threads take neighbouring addresses, whichever way the matrix is stored.
  const bool by_rows = column < row;
  for (int slow = threadIdx.y; slow < SIDE && mode != ZERO; slow += ROWS) {
    const int i = by_rows ? slow : threadIdx.x, j = by_rows ? threadIdx.x : slow;
    if (top + i > left + j || left + j >= n) continue;
    T& entry = a[(top + i) * row + (left + j) * column];
    tile[i][j] = mode == HERMITIAN ? conjugated(entry) : entry;
    if (top + i == left + j && mode == HERMITIAN) entry = real_part(entry);
  }
  __syncthreads();
  for (int slow = threadIdx.y; slow < SIDE; slow += ROWS) {
    const int j = by_rows ? slow : threadIdx.x, i = by_rows ? threadIdx.x : slow;
    if (top + i < left + j && left + j < n)
      a[(left + j) * row + (top + i) * column] = mode == ZERO ? T(0) : tile[i][j];
  }
}
