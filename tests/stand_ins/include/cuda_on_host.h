// Runs a CUDA kernel on the processor. Each thread of a block is a fiber, which runs until it has to
// wait at a barrier. A few blocks run at once, each in a thread of the operating system.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

using std::copysign, std::fabs, std::min, std::sqrt;

struct Index { unsigned x; };
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) double2 { double x, y; };
thread_local double2 dynamic[(1 << 16) / sizeof(double2)];  // the shared memory that a launch asks for

namespace host {

constexpr int BLOCKS_AT_ONCE = 3, STACK_BYTES = 1 << 16;

struct Barrier { int members, arrived, round; };

struct Fiber {
  jmp_buf place;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  bool is_done;
};

static thread_local struct {
  jmp_buf scheduler;
  const std::function<void()>* body;
  std::vector<Fiber> fibers;
  Barrier all, warps[32];
  double slots[2][1024];  // for shuffles, by the parity of their round
} block;

// swapcontext would make a system call each time.
static void yield() {
  if (!_setjmp(block.fibers[threadIdx.x].place)) _longjmp(block.scheduler, 1);
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(block.scheduler)) _longjmp(block.fibers[thread].place, 1);
}

static void open_if_full(Barrier& barrier) {
  if (barrier.arrived >= barrier.members) barrier.arrived = 0, ++barrier.round;
}

static void wait_at(Barrier& barrier) {
  const int round = barrier.round;
  ++barrier.arrived, open_if_full(barrier);
  while (barrier.round == round) yield();
}

static void serve() {
  for (yield();; yield()) {
    (*block.body)();
    block.fibers[threadIdx.x].is_done = true;
    for (Barrier* barrier : {&block.all, block.warps + threadIdx.x / 32}) --barrier->members, open_if_full(*barrier);
  }
}

static void start_fiber(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {block.fibers[thread].stack.get(), 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  threadIdx.x = thread;
  if (!_setjmp(block.scheduler)) setcontext(&context);
}

// The direction in which the fibers take turns changes, so a missing barrier shows either way.
static void run_block(int threads) {
  block.all = {threads};
  for (int warp = 0; warp < 32; ++warp) block.warps[warp] = {min(32, threads - 32 * warp)};
  for (Fiber& fiber : block.fibers) fiber.is_done = false;
  for (unsigned turn = blockIdx.x; block.all.members; turn = turn * 1103515245 + 12345)
    for (int at = 0; at < threads; ++at)
      if (const int thread = turn >> 20 & 1 ? threads - 1 - at : at; !block.fibers[thread].is_done) resume(thread);
}

static void run_grid(int blocks, int threads, const std::function<void()>& body) {
  std::atomic<int> next = 0;
  std::vector<std::thread> running;
  for (int at = 0; at < min(blocks, BLOCKS_AT_ONCE); ++at)
    running.emplace_back([&] {
      gridDim.x = blocks, blockDim.x = threads, block.body = &body, block.fibers.resize(threads);
      for (int thread = 0; thread < threads; ++thread) start_fiber(thread);
      while (int(blockIdx.x = next++) < blocks) run_block(threads);
    });
  for (std::thread& each : running) each.join();
}

template <typename... Parameters, size_t... AT>
void launch(void (*kernel)(Parameters...), int blocks, int threads, void** values, std::index_sequence<AT...>) {
  run_grid(blocks, threads, [=] { kernel(*(Parameters*)values[AT]...); });
}

// It launches the kernel only if the arguments' `kinds` are those of its parameters. A kind is a
// size, which is negative for a float.
template <typename... Parameters>
bool launch(void (*kernel)(Parameters...), int blocks, int threads, void** values, int* kinds, int count) {
  const std::vector<int> wanted = {int(sizeof(Parameters)) * (std::is_floating_point_v<Parameters> ? -1 : 1)...};
  if (wanted != std::vector(kinds, kinds + count)) return false;
  launch(kernel, blocks, threads, values, std::index_sequence_for<Parameters...>{});
  return true;
}

}  // namespace host

static void __syncthreads() { host::wait_at(host::block.all); }
static void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
static void __nanosleep(unsigned) { std::this_thread::yield(); }
static int atomicAdd(int* at, int x) { return __atomic_fetch_add(at, x, __ATOMIC_SEQ_CST); }
template <typename T> T __ldcg(const T* at) { return *(const volatile T*)at; }

static long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
static double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

template <typename T>
T __shfl_xor_sync(unsigned, T x, int lanes) {
  host::Barrier& warp = host::block.warps[threadIdx.x / 32];
  if (warp.members != 32) abort();  // on a GPU, the result would be undefined
  double* const slots = host::block.slots[warp.round % 2];
  slots[threadIdx.x] = x;
  host::wait_at(warp);
  return slots[threadIdx.x ^ lanes];
}
