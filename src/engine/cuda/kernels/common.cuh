// What every kernel starts with. Its Rust file defines THREADS, VECTOR and its own constants, and
// one of FP32, FP16 and BF16. NVRTC is given no header, so it needs no toolkit.

#ifdef EMULATED
#include "emulation.h"
#else
// On Hopper a kernel is started while the one before it runs, and waits here for its results.
__device__ inline void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#define KERNEL(name)                                                \
  __device__ __forceinline__ void name##_thread(const Arguments& a); \
  extern "C" __global__ void __launch_bounds__(THREADS)             \
      name(const __grid_constant__ Arguments a) {                   \
    static_assert(sizeof(Arguments) == ARGUMENTS_SIZE);             \
    follow_previous_kernel();                                       \
    name##_thread(a);                                               \
  }                                                                 \
  __device__ __forceinline__ void name##_thread(const Arguments& a)

__device__ inline float from_fp16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short to_fp16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
#define MINUS_INFINITY __uint_as_float(0xff800000u)

// A Number is the bits of one value in the model's type. All arithmetic is in FP32.
#if defined(FP32)
using Number = unsigned;
__device__ inline float widen(Number bits) { return __uint_as_float(bits); }
__device__ inline Number narrow(float value) { return __float_as_uint(value); }
#elif defined(FP16)
using Number = unsigned short;
__device__ inline float widen(Number bits) { return from_fp16(bits); }
__device__ inline Number narrow(float value) { return to_fp16(value); }
#else
using Number = unsigned short;
__device__ inline float widen(Number bits) { return __uint_as_float(unsigned(bits) << 16); }
__device__ inline Number narrow(float value) {
#if __CUDA_ARCH__ >= 800
  Number bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
#endif

#if VECTOR > 1
using Word = unsigned;
#else
using Word = Number;
#endif

// VECTOR neighbours, which move to and from memory in one instruction.
struct alignas(VECTOR * sizeof(Number) < 16 ? VECTOR * sizeof(Number) : 16) Pack {
  static constexpr int PER_WORD = sizeof(Word) / sizeof(Number);
  Word words[VECTOR / PER_WORD];

  __device__ float operator[](int i) const {
    return widen(Number(words[i / PER_WORD] >> i % PER_WORD * 16));
  }
};

__device__ inline Pack load(const Number* from) { return *reinterpret_cast<const Pack*>(from); }

__device__ inline void store(Number* to, const float (&values)[VECTOR]) {
  Pack pack = {};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    pack.words[i / Pack::PER_WORD] |= Word(narrow(values[i])) << i % Pack::PER_WORD * 16;
  }
  *reinterpret_cast<Pack*>(to) = pack;
}

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <typename T>
__device__ inline T exchange(T value, int distance) {
  return __shfl_xor_sync(0xffffffffu, value, distance);
}

// Each of COUNT neighbouring threads gets their sum.
template <int COUNT = WARP>
__device__ inline float lane_sum(float value) {
#pragma unroll
  for (int distance = COUNT / 2; distance > 0; distance /= 2) value += exchange(value, distance);
  return value;
}

__device__ inline float block_sum(float value) {
  __shared__ float sums[WARPS];
  int lane = threadIdx.x % WARP;
  value = lane_sum(value);
  __syncthreads();
  if (lane == 0) sums[threadIdx.x / WARP] = value;
  __syncthreads();
  return lane_sum(lane < WARPS ? sums[lane] : 0.0f);
}
