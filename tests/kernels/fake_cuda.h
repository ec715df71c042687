// Enough of CUDA for an ordinary C++ compiler to build and run a kernel's GPU source.
//
// A warp's threads are fibers. Each runs alone as far as its next barrier, and their order changes
// at every barrier, so a thread sees stale or overwritten memory wherever one is missing.

#include <ucontext.h>

#define __CUDACC__
#define __device__
#define __forceinline__ inline
#define __global__
#define __shared__ static
#define memcpy __builtin_memcpy

#define UNARY(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
namespace kernel {
UNARY(cbrt) UNARY(ceil) UNARY(cos) UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(log)
UNARY(log1p) UNARY(rint) UNARY(round) UNARY(sin) UNARY(sqrt) UNARY(tan) UNARY(tanh)
UNARY(exp2) UNARY(log2)
BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(pow)
}  // namespace kernel
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

static struct { unsigned x; } blockIdx, blockDim, threadIdx;

namespace fake {

constexpr int WARP = 32, STACK_BYTES = 1 << 20;
enum Stop { AT_BARRIER, AT_SHUFFLE, AT_END };

// `swapcontext` makes a system call each time, so fibers switch by these much quicker jumps.
using Place = void* [5];
static struct { Place place; Stop stop; bool is_started; } fibers[WARP];
static Place scheduler;
static unsigned long long turn, offered[2][WARP];
static void (*thread_body)();

#define UNCHECKED __attribute__((noinline, no_sanitize_address))

UNCHECKED static void jump(Place to) { __builtin_longjmp(to, 1); }
UNCHECKED static void leave(Place from, Place to) { if (!__builtin_setjmp(from)) jump(to); }

static void wait(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  leave(fibers[threadIdx.x].place, scheduler);
}

static void run_fiber() {
  while (true) thread_body(), wait(AT_END);
}

UNCHECKED static void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = __builtin_malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_fiber, 0);
  fibers[threadIdx.x].is_started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Returns whether the warp's threads always stopped for the same reason.
static bool run_warp() {
  for (bool agree = true;; turn++) {
    // An odd stride visits every thread.
    unsigned random = turn * 0x9e3779b97f4a7c15 >> 40, first = random, stride = random >> 8 | 1;
    int num_ended = 0;
    for (unsigned k = 0; k < WARP; k++) {
      auto& fiber = fibers[threadIdx.x = (first + k * stride) % WARP];
      if (agree || fiber.stop != AT_END) fiber.is_started ? leave(scheduler, fiber.place) : start_fiber();
      num_ended += fiber.stop == AT_END;
    }
    for (auto& fiber : fibers) agree &= fiber.stop == fibers[0].stop;
    if (num_ended == WARP) return agree;
  }
}

// Runs `body` in each thread of each block. Returns false if a warp's threads parted ways.
static bool launch(unsigned num_blocks, unsigned num_threads, bool has_barriers, void (*body)()) {
  bool agree = !has_barriers || num_threads == WARP;
  blockDim.x = num_threads, thread_body = body;
  for (blockIdx.x = num_blocks; agree && blockIdx.x-- > 0;) {
    if (has_barriers) agree = run_warp();
    else for (threadIdx.x = 0; threadIdx.x < num_threads; threadIdx.x++) body();
  }
  return agree;
}

}  // namespace fake

inline void __syncwarp() { fake::wait(fake::AT_BARRIER); }

template <class T> T __shfl_sync(unsigned mask, T x, int member) {
  unsigned long long* row = fake::offered[fake::turn % 2];
  row[threadIdx.x] = x;
  fake::wait(fake::AT_SHUFFLE);
  return T(row[member]);
}
