// What a GPU's compiler would supply, for g++ or clang++. Blocks run one after another. A block's
// threads are fibres, each of which runs until it must wait for others.
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __forceinline__ inline
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct Index { unsigned x; };
static Index threadIdx, blockIdx, gridDim;
static uint4 dynamic_shared[(99 << 10) / 16];

namespace host {
constexpr int MOST_THREADS = 1024, STACK_BYTES = 64 << 10;
struct Barrier { unsigned arrived, passed; };
struct Fibre { jmp_buf resume; bool is_done; int turn; };
static Fibre fibres[MOST_THREADS];
static Barrier whole_block, warps[MOST_THREADS / 32];
static unsigned long long exchanged[2][MOST_THREADS];
static jmp_buf launcher;
static unsigned threads, running, made, idle_turns;
static int direction;
static void (*body)();

// Goes on with the next thread that has not ended. Blocks take the threads in opposite orders, so
// that a missing barrier shows whichever way the data flows.
static void yield() {
  if (_setjmp(fibres[threadIdx.x].resume)) return;
  if (running == 0) _longjmp(launcher, 1);
  if (++idle_turns > 4 * MOST_THREADS) { fputs("a barrier is never reached by all\n", stderr); abort(); }
  do threadIdx.x = (threadIdx.x + threads + direction) % threads; while (fibres[threadIdx.x].is_done);
  _longjmp(fibres[threadIdx.x].resume, 1);
}

static void meet(Barrier& barrier, unsigned count) {
  const unsigned passed = barrier.passed;
  idle_turns = 0;
  if (++barrier.arrived == count) barrier = {0, passed + 1};
  while (barrier.passed == passed) yield();
}

static void fibre() {
  if (!_setjmp(fibres[made].resume)) _longjmp(launcher, 1);
  for (;;) {
    body();
    fibres[threadIdx.x].is_done = true;
    running--, idle_turns = 0;
    yield();
  }
}

static void run(void (*kernel)(), unsigned blocks, unsigned count) {
  for (; made < count; made++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, fibre, 0);
    if (!_setjmp(launcher)) setcontext(&context);
  }
  body = kernel, threads = count, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (unsigned i = 0; i < count; i++) fibres[i].is_done = false, fibres[i].turn = 0;
    memset(dynamic_shared, 0xff, sizeof dynamic_shared);
    direction = direction == 1 ? -1 : 1;
    running = count, threadIdx.x = direction == 1 ? 0 : count - 1;
    if (!_setjmp(launcher)) _longjmp(fibres[threadIdx.x].resume, 1);
  }
}

// Returns the size of the arguments. With no blocks, it does nothing else.
template <class Arguments> size_t launch(void (*kernel)(Arguments), unsigned blocks, unsigned count, const void* words) {
  static void (*chosen)(Arguments);
  static Arguments arguments;
  if (!blocks) return sizeof arguments;
  chosen = kernel;
  memcpy(&arguments, words, sizeof arguments);
  run([] { chosen(arguments); }, blocks, count);
  return sizeof arguments;
}
}  // namespace host

static void __syncthreads() { host::meet(host::whole_block, host::threads); }

#define __builtin_amdgcn_fence(...)
static void __builtin_amdgcn_wave_barrier() { host::meet(host::warps[threadIdx.x / 32], 32); }

template <class T> __attribute__((noinline)) T __shfl(T value, int lane) {
  const unsigned own = threadIdx.x;
  unsigned long long* slots = host::exchanged[host::fibres[own].turn ^= 1];
  memcpy(&slots[own], &value, sizeof value);
  host::meet(host::warps[own / 32], 32);
  memcpy(&value, &slots[own / 32 * 32 + lane], sizeof value);
  return value;
}
template <class T> T __shfl_xor(T value, int mask) { return __shfl(value, threadIdx.x % 32 ^ mask); }

template <class T> T atomicAdd(T* to, T value) { return (*to += value) - value; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const unsigned long long both = (unsigned long long)b << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / sqrtf(x))
#define cospif(x) (float)cos(M_PI * (x))
#define sinpif(x) (float)sin(M_PI * (x))
