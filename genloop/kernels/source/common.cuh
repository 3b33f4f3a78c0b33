// Small tools that every kernel uses.

constexpr int WARPS = THREADS / 32;

DEVICE int thread() { return threadIdx.x; }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

template <class T> DEVICE T* shared_at(u32 offset, u32 more = 0) { return (T*)((u8*)dynamic_shared + offset + more); }

#define CEILING(count, each) (((count) + (each) - 1) / (each))

// A kernel's arguments, each of 64 bits: addresses, counts, or the bits of floats.
template <int COUNT> struct Arguments {
  u64 words[COUNT];
  template <class T> DEVICE T* pointer(int index) const { return (T*)words[index]; }
  DEVICE float number(int index) const { return __uint_as_float((u32)words[index]); }
};

DEVICE float widen(BFloat value) { return __uint_as_float((u32)value.bits << 16); }
DEVICE float widen(float value) { return value; }
DEVICE float widen(int value) { return value; }
DEVICE float widen(long long value) { return value; }
DEVICE float widen(u8 value) { return value; }

DEVICE void narrow(float value, float& to) { to = value; }
DEVICE void narrow(float value, BFloat& to) {
  const u32 bits = __float_as_uint(value);
  to.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// COUNT consecutive elements, for vectorised loads and stores. Their address must be aligned to match.
template <class T, int COUNT> struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Several {
  T at[COUNT];
};

// All-reduce within each group of LANES neighbouring lanes.
template <int LANES, class T> DEVICE T lanes_sum(T value) {
  UNROLL for (int mask = 1; mask < LANES; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}
template <int LANES, class T> DEVICE T lanes_max(T value) {
  UNROLL for (int mask = 1; mask < LANES; mask *= 2) {
    const T other = shuffle_xor(value, mask);
    value = other > value ? other : value;
  }
  return value;
}

// Packs a float and its index into an integer key. In descending order, NaN comes first, then the
// largest value, and among equal values the lowest index. No key is 0, so 0 can mean "none".
DEVICE u64 sort_key(float value, int index) {
  const u32 bits = __float_as_uint(value + 0.f);  // The sum makes -0 equal to 0.
  const u32 ordered = value != value ? ~0u : bits ^ (bits >> 31 ? ~0u : 1u << 31);
  return (u64)ordered << 32 | ~(u32)index;
}
DEVICE int index_of(u64 key) { return ~(u32)key; }
DEVICE float value_of(u64 key) {
  const u32 ordered = key >> 32;
  return __uint_as_float(ordered ^ (ordered >> 31 ? 1u << 31 : ~0u));
}

// Clamps an index to a table's rows, since a model's file may hold any value. Negatives count from the end.
DEVICE int row_within(float index, int rows) {
  return (int)fminf(fmaxf(index < 0 ? index + rows : index, 0.f), rows - 1.f);
}
