// What a GPU's compiler would supply, for g++. Blocks run one after another. A block's threads are
// fibres, each of which runs until it must wait for others.
//
// Nothing here is static, since two objects share it: see `_optimised_helpers` in building.py.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C's own headers are far quicker to parse than C++'s.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define ALWAYS_INLINE inline __attribute__((always_inline))

#define __device__
#define __forceinline__ inline
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct Index { unsigned x; };
inline Index threadIdx, blockIdx, gridDim;
inline uint4 dynamic_shared[(99 << 10) / 16];

namespace host {
constexpr int MOST_THREADS = 1024, MOST_SHUFFLES = 32;
constexpr int STACK_BYTES = (64 << 10) + 832;  // The odd size spreads the stacks over the CPU's cache.
struct Barrier { unsigned arrived, passed; };
// A fibre that waits at a barrier can go on once that barrier's count of passes has changed.
struct Fibre { void* resume[5]; const Barrier* barrier; unsigned passed; int turn; };
inline Fibre fibres[MOST_THREADS], launcher;
inline Barrier whole_block, warps[MOST_THREADS / 32], never;
inline unsigned long long exchanged[2][MOST_THREADS];
// The state of `in_one_exchange`.
inline enum Phase { NO_GROUP, GIVING, TAKING } phase;
inline unsigned grouped[2][MOST_THREADS / 32][MOST_SHUFFLES][32], (*group)[32], shuffles;
inline unsigned threads, running, made;
inline int direction;
inline void (*body)();

// g++'s own setjmp saves three words, and is quicker than the C library's. `noipa` keeps a caller
// from assuming that any register survives a switch.
[[noreturn]] __attribute__((noipa)) inline void resume(Fibre& fibre) { __builtin_longjmp(fibre.resume, 1); }
__attribute__((noipa)) inline void switch_to(Fibre& from, Fibre& to) {
  if (!__builtin_setjmp(from.resume)) resume(to);
}

ALWAYS_INLINE bool can_go_on(const Fibre& fibre) { return !fibre.barrier || fibre.barrier->passed != fibre.passed; }

// Returns the next thread that can go on, from the same warp if there is one. Blocks take the
// threads in opposite orders, so that a missing barrier shows whichever way the data flows.
ALWAYS_INLINE unsigned next_thread(unsigned own) {
  for (unsigned step = 1; step < 32; step++)
    if (const unsigned next = own / 32 * 32 + (own + direction * step) % 32; can_go_on(fibres[next])) return next;
  for (unsigned step = 1; step < threads; step++)
    if (const unsigned next = (own + threads + direction * step) % threads; can_go_on(fibres[next])) return next;
  fputs("a barrier is never reached by all\n", stderr);
  abort();
}

ALWAYS_INLINE void wait_at(const Barrier& barrier) {
  Fibre& own = fibres[threadIdx.x];
  own.barrier = &barrier, own.passed = barrier.passed;
  switch_to(own, running ? fibres[threadIdx.x = next_thread(threadIdx.x)] : launcher);
}

ALWAYS_INLINE void meet(Barrier& barrier, unsigned count) {
  if (++barrier.arrived == count) barrier = {0, barrier.passed + 1};
  else wait_at(barrier);
}

// Runs `code(is_real)`, whose shuffles of words must not depend on each other's results, with one
// switch of fibres for them all. A first run only collects what each lane gives.
template <class Code> __attribute__((flatten)) void in_one_exchange(Code code) {
  const unsigned own = threadIdx.x;
  const auto slots = grouped[fibres[own].turn ^= 1][own / 32];
  phase = GIVING, group = slots, shuffles = 0;
  code(false);
  phase = NO_GROUP;
  meet(warps[own / 32], 32);
  phase = TAKING, group = slots, shuffles = 0;
  code(true);
  phase = NO_GROUP;
}

inline void fibre() {
  switch_to(fibres[made], launcher);
  for (;;) {
    body();
    running--;
    wait_at(never);
  }
}

__attribute__((noipa)) inline void run(void (*kernel)(), unsigned blocks, unsigned count) {
  for (; made < count; made++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, fibre, 0);
    if (!__builtin_setjmp(launcher.resume)) setcontext(&context);
  }
  body = kernel, threads = count, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (unsigned i = 0; i < count; i++) fibres[i].barrier = nullptr, fibres[i].turn = 0;
    memset(dynamic_shared, 0xff, sizeof dynamic_shared);
    direction = direction == 1 ? -1 : 1;
    running = count, threadIdx.x = direction == 1 ? 0 : count - 1;
    switch_to(launcher, fibres[threadIdx.x]);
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

inline void __syncthreads() { host::meet(host::whole_block, host::threads); }

#define __builtin_amdgcn_fence(...)
inline void __builtin_amdgcn_wave_barrier() { host::meet(host::warps[threadIdx.x / 32], 32); }

template <class T> T __shfl(T value, int lane) {
  const unsigned own = threadIdx.x;
  if constexpr (__is_same(T, unsigned)) {
    if (host::phase == host::GIVING) return host::group[host::shuffles++][own % 32] = value;
    if (host::phase == host::TAKING) return host::group[host::shuffles++][lane];
  }
  unsigned long long* slots = host::exchanged[host::fibres[own].turn ^= 1];
  memcpy(&slots[own], &value, sizeof value);
  host::meet(host::warps[own / 32], 32);
  memcpy(&value, &slots[own / 32 * 32 + lane], sizeof value);
  return value;
}
template <class T> T __shfl_xor(T value, int mask) { return __shfl(value, threadIdx.x % 32 ^ mask); }

// A matrix instruction is 32 independent shuffles, which would otherwise take most of the time.
#define each_word_pair_at_once(a, b, ...) \
  host::in_one_exchange([&](bool is_real) { each_word_pair(a, b, [&](auto... words) { if (is_real) (__VA_ARGS__)(words...); }); })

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
