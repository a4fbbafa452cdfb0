// Runs a kernel on a CPU, as C++. Each of a block's threads is a fibre. A warp runs as far as it can
// before the next one starts, so a missing barrier gives a wrong result. One launch runs at a time.

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __shared__ static

struct Index {
  unsigned x, y, z;
};
static Index threadIdx, blockIdx, gridDim;

namespace emulation {

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

constexpr size_t STACK_SIZE = 64 << 10;
static char stacks[THREADS][STACK_SIZE];
static jmp_buf scheduler, fibres[THREADS];
static State states[THREADS];
static bool has_fibres;
static void (*body)();

// swapcontext would make a system call each time.
[[gnu::noinline]] static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void pause(State state) {
  states[threadIdx.x] = state;
  jump(fibres[threadIdx.x], scheduler);
}

static void live() {
  for (;;) {
    pause(DONE);
    body();
  }
}

[[gnu::noinline]] static void start_fibre() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[threadIdx.x];
  context.uc_stack.ss_size = STACK_SIZE;
  makecontext(&context, live, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static State common_state(int first, int count) {
  for (int thread = first; thread < first + count; ++thread) {
    if (states[thread] == states[first]) continue;
    fputs("a kernel's threads do not all reach the same barrier\n", stderr);
    abort();
  }
  return states[first];
}

static void run_block() {
  do {
    for (int first = 0; first < THREADS; first += 32) {
      do {
        for (int thread = first; thread < first + 32; ++thread) {
          threadIdx.x = thread;
          jump(scheduler, fibres[thread]);
        }
      } while (common_state(first, 32) == AT_WARP_BARRIER);
    }
  } while (common_state(0, THREADS) == AT_BLOCK_BARRIER);
}

static void run_grid(const Index& grid, void (*thread)()) {
  for (threadIdx.x = 0; !has_fibres && threadIdx.x < THREADS; ++threadIdx.x) start_fibre();
  has_fibres = true;
  body = thread;
  gridDim = grid;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
    }
  }
}

}  // namespace emulation

#define KERNEL(name)                                                                 \
  static void name##_thread(const Arguments& a);                                     \
  extern "C" [[gnu::visibility("default")]] void name(const Index* grid,             \
                                                      const void* arguments) {       \
    static_assert(sizeof(Arguments) == ARGUMENTS_SIZE);                              \
    static Arguments copy;                                                           \
    memcpy(&copy, arguments, sizeof copy);                                           \
    emulation::run_grid(*grid, [] { name##_thread(copy); });                         \
  }                                                                                  \
  static void name##_thread(const Arguments& a)

inline void __syncthreads() { emulation::pause(emulation::AT_BLOCK_BARRIER); }
inline void __syncwarp() { emulation::pause(emulation::AT_WARP_BARRIER); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  // Two sets in turn, since a lane may offer its next value before the others have read this one.
  static T offers[2][THREADS];
  static unsigned char turns[THREADS];
  int turn = turns[threadIdx.x] ^= 1;
  offers[turn][threadIdx.x] = value;
  __syncwarp();
  return offers[turn][threadIdx.x ^ distance];
}

template <typename T>
void atomicAdd(T* sum, T value) {
  *sum += value;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
#define __expf expf
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float from_fp16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_fp16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
