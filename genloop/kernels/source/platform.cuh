// All vendor-specific code. The other files use only these names, and plain C++17.
//
// A warp has 32 lanes. The tensor core (mma) instructions see it as 8 "quads" of 4 lanes. A lane's
// quad is lane / 4, and its "place" in the quad is lane % 4.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// Two blocks must fit on a multiprocessor, so that a kernel can start while another runs.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2) void

struct Half { u16 bits; };
struct BFloat { u16 bits; };

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
extern __shared__ uint4 dynamic_shared[];  // The launch says how much there is.
#endif

#if defined(__CUDACC_RTC__)

DEVICE void sync_warp() { __syncwarp(); }
template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

DEVICE float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
DEVICE void narrow(float value, Half& to) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value)); }

// Starts an asynchronous copy from global to shared memory. `end_copies` commits the copies so far
// as a group, and `wait_for_copies` waits until at most the latest PENDING groups are in flight.
//
// The copied data is read only once. LEAVES_FIRST marks it evict-first in the L2 cache, so that the
// kernels' code and activations stay cached between layers. That hint slows a long run of copies.
template <int BYTES, bool LEAVES_FIRST = true> DEVICE void copy_ahead(void* to, const void* from) {
  const u32 address = __cvta_generic_to_shared(to);
  if constexpr (BYTES == 2) {
    *(u16*)to = *(const u16*)from;
  } else if constexpr (LEAVES_FIRST) {
    // Without the mask, ptxas 13 may add a uniform register to the address. Combined with a cache
    // policy, that produces an illegal instruction.
    const u32 masked = address & 0xfffffffu;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(masked), "l"(from), "l"(policy) : "memory");
    else asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], %2, %3;" ::"r"(masked), "l"(from), "n"(BYTES), "l"(policy) : "memory");
  } else if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(BYTES) : "memory");
  }
}
DEVICE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  sync_warp();
}

// Loads past the L1 cache, so a finished kernel's writes are seen even before `wait_for_previous`.
DEVICE float load_fresh(const float* address) { return __ldcg(address); }

// Programmatic dependent launch, from Hopper on. The next kernel may start once every block of this
// one has called `let_next_start`, or ended. A block calls it only after `wait_for_previous`. So code
// before `wait_for_previous` may overlap the previous kernel, but never the kernel before that.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
DEVICE void wait_for_previous(bool lets_next_start = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (lets_next_start) let_next_start();
}

// Adds the product of 16 x 32 unsigned bytes `a` and 32 x 8 signed bytes `b` to `c`. The layout is
// that of `tile_mma` below, with four elements in a word.
DEVICE void byte_mma(const u32 (&a)[4], const u32 (&b)[2], int (&c)[4]) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Each lane computes two dot products: 32 quantised weights (`codes`) from each of two rows, times
// the same 32 inputs. Both sums begin at `start`. An input is 256 * high + low, for signed bytes that
// are stored apart: planes[0] and planes[pitch] have the low bytes, and planes[1] and planes[pitch + 1]
// the high bytes. Lanes with the same place in their quads must pass the same inputs.
//
// The mma's B operand is block-diagonal: columns 2p and 2p + 1 are place p's low and high bytes.
DEVICE void piece_dots(const u32 (&codes)[2][8], const uint4* planes, int pitch, int start, int (&dots)[2]) {
  const int quad = threadIdx.x % 32 / 4;
  uint4 first = {}, last = {};
  if (quad / 2 == threadIdx.x % 4) {
    first = planes[quad % 2];
    last = planes[quad % 2 + pitch];
  }
  const u32 inputs[8] = {first.x, first.y, first.z, first.w, last.x, last.y, last.z, last.w};
  int sums[4] = {start, 0, start, 0};
  UNROLL for (int i = 0; i < 8; i += 2)
    byte_mma({codes[0][i], codes[1][i], codes[0][i + 1], codes[1][i + 1]}, {inputs[i], inputs[i + 1]}, sums);
  dots[0] = sums[0] + 256 * sums[1];
  dots[1] = sums[2] + 256 * sums[3];
}

// Adds the product of a 16 x 16 matrix `a` and a 16 x 8 matrix `b` to `c`. Words hold two elements.
// For quad q and place p, a[0] has row q at columns 2p and 2p + 1, a[1] the same of row q + 8, and
// a[2] and a[3] are 8 columns further. b[0] has column q at rows 2p and 2p + 1, and b[1] is 8 rows
// further. c[0] and c[1] are row q at columns 2p and 2p + 1, and c[2] and c[3] the same of row q + 8.
#define TILE_MMA(Type, name)                                                                      \
  DEVICE void tile_mma(Type, const u32 (&a)[4], const u32 (&b)[2], float (&c)[4]) {               \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                           \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                              \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                      \
  }
TILE_MMA(Half, "f16")
TILE_MMA(BFloat, "bf16")

#else  // The same functions without NVIDIA's instructions, for hipRTC and for emulation on the CPU.

template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor(value, mask); }

DEVICE float widen(Half value) { return __builtin_bit_cast(_Float16, value.bits); }
DEVICE void narrow(float value, Half& to) { to.bits = __builtin_bit_cast(u16, (_Float16)value); }

DEVICE float load_fresh(const float* address) { return *address; }

DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}
DEVICE void end_copies() {}
template <int PENDING> DEVICE void wait_for_copies() { sync_warp(); }
DEVICE void let_next_start() {}
DEVICE void wait_for_previous(bool = true) {}

DEVICE float widen(BFloat value);
// Adds the products of two pairs of 16-bit floats.
template <class T> DEVICE float pair_dot(T, u32 a, u32 b, float sum) {
  UNROLL for (int shift = 0; shift < 32; shift += 16) sum = fmaf(widen(T{(u16)(a >> shift)}), widen(T{(u16)(b >> shift)}), sum);
  return sum;
}

#if defined(__HIPCC_RTC__)

// A synchronous copy. Given that the source is in global memory (address space 1), the compiler
// issues a whole run of loads before it waits for the first.
template <int BYTES, bool = true> DEVICE void copy_ahead(void* to, const void* from) {
  if constexpr (BYTES == 2) {
    *(u16*)to = *(const __attribute__((address_space(1))) u16*)from;
  } else {
    typedef u32 Words __attribute__((ext_vector_type(BYTES / 4), may_alias));
    *(Words*)to = *(const __attribute__((address_space(1))) Words*)from;
  }
}

// Reads a value from another lane of the quad. Unlike a shuffle, this does not use the shared memory unit.
template <int PLACE> DEVICE u32 from_own_quad(u32 value) { return __builtin_amdgcn_mov_dpp((int)value, 0x55 * PLACE, 15, 15, true); }

DEVICE int byte_dot(u32 codes, u32 inputs, int sum) { return __builtin_amdgcn_sudot4(false, codes, true, inputs, sum, false); }

DEVICE float pair_dot(Half, u32 a, u32 b, float sum) {
  typedef _Float16 Pair __attribute__((ext_vector_type(2)));
  return __builtin_amdgcn_fdot2(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b), sum, false);
}

#else

template <int BYTES, bool = true> DEVICE void copy_ahead(void* to, const void* from) {
  __builtin_memcpy(__builtin_assume_aligned(to, BYTES), __builtin_assume_aligned(from, BYTES), BYTES);
}

template <int PLACE> DEVICE u32 from_own_quad(u32 value) { return __shfl(value, threadIdx.x % 32 / 4 * 4 + PLACE); }

DEVICE int byte_dot(u32 codes, u32 inputs, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (u8)(codes >> shift) * (signed char)(inputs >> shift);
  return sum;
}

#endif

DEVICE void piece_dots(const u32 (&codes)[2][8], const uint4* planes, int pitch, int start, int (&dots)[2]) {
  dots[0] = dots[1] = 0;
  UNROLL for (int plane = 1; plane >= 0; plane--) {
    const uint4 first = planes[plane], last = planes[plane + pitch];
    const u32 inputs[8] = {first.x, first.y, first.z, first.w, last.x, last.y, last.z, last.w};
    UNROLL for (int row = 0; row < 2; row++) {
      dots[row] *= 256;
      UNROLL for (int i = 0; i < 8; i++) dots[row] = byte_dot(codes[row][i], inputs[i], dots[row]);
    }
  }
  dots[0] += start;
  dots[1] += start;
}

// Emulates an mma with shuffles: calls `visit(i, word of a, word of b)` for each term of the lane's c[i].
template <int PLACE = 0, class Visit> DEVICE void each_word_pair(const u32 (&a)[4], const u32 (&b)[2], Visit visit) {
  UNROLL for (int further = 0; further < 2; further++) {
    u32 rows[2], columns[2];
    UNROLL for (int i = 0; i < 2; i++) {
      rows[i] = from_own_quad<PLACE>(a[2 * further + i]);
      columns[i] = __shfl(b[further], (threadIdx.x % 4 * 2 + i) * 4 + PLACE);
    }
    UNROLL for (int i = 0; i < 4; i++) visit(i, rows[i / 2], columns[i % 2]);
  }
  if constexpr (PLACE < 3) each_word_pair<PLACE + 1>(a, b, visit);
}

DEVICE void byte_mma(const u32 (&a)[4], const u32 (&b)[2], int (&c)[4]) {
  each_word_pair(a, b, [&](int i, u32 row, u32 column) { c[i] = byte_dot(row, column, c[i]); });
#if defined(__HIPCC_RTC__)
  // Otherwise the compiler does all the shuffles before any dot product, and runs out of registers.
  asm volatile("" : "+v"(c[0]), "+v"(c[1]), "+v"(c[2]), "+v"(c[3]));
  __builtin_amdgcn_sched_barrier(0);
#endif
}

template <class T> DEVICE void tile_mma(T, const u32 (&a)[4], const u32 (&b)[2], float (&c)[4]) {
  each_word_pair(a, b, [&](int i, u32 row, u32 column) { c[i] = pair_dot(T(), row, column, c[i]); });
}

#endif
