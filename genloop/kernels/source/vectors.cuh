// One token's vectors, held in a block's registers. All that lies between two matmuls is written
// with these.
//
// A thread has 8 consecutive elements, and the block's threads together have a chunk. A `Span` is
// as many chunks as are computed at once: all of them if a norm needs the whole vector.

constexpr int CHUNK = 8 * THREADS;

template <class T, int CHUNKS> struct Vector { Several<T, 8> chunks[CHUNKS]; };

DEVICE float element(float scalar, int, int) { return scalar; }
template <class T, int CHUNKS> DEVICE float element(const Vector<T, CHUNKS>& v, int chunk, int i) {
  return widen(v.chunks[chunk].at[i]);
}

// The offset that is added to the weights of each block of codes has two forms. If OFFSET_BITS is the
// codes' own, a packed zero point takes the place of the middle code. Otherwise a float, of the
// scale's type, is shared out among the block's weights.
template <class Scale, int BITS, int BLOCK, int OFFSET_BITS, bool IS_ZERO_POINT = OFFSET_BITS == BITS> struct Offsets {
  typedef Scale Stored;
  static DEVICE float read(const Stored* row, int block) { return widen(row[block]); }
  static DEVICE float total(float offset, float) { return offset; }
};
template <class Scale, int BITS, int BLOCK, int OFFSET_BITS> struct Offsets<Scale, BITS, BLOCK, OFFSET_BITS, true> {
  typedef u8 Stored;
  static DEVICE float read(const Stored* row, int block) { return (1 << BITS) / 2 - (row[block * BITS / 8] >> block * BITS % 8 & (1 << BITS) - 1); }
  static DEVICE float total(float steps, float scale) { return steps * BLOCK * scale; }
};

template <int NORMS> struct NormSums { alignas(16) float of_warps[NORMS + 1][WARPS]; };

template <int WIDTH, int CHUNKS> struct Span {
  typedef Vector<float, CHUNKS> Floats;
  int token;
  int first;   // Element.
  bool keeps;  // Whether this block is the one to store what later kernels read.
  bool lets_next_start = true;  // Once it has waited for the previous kernel.

  DEVICE int at(int chunk) const { return first + chunk * CHUNK + 8 * thread(); }
  DEVICE bool has(int chunk) const { return at(chunk) < WIDTH; }
  // Warps with no elements skip the arithmetic.
  DEVICE bool warp_has(int chunk) const { return at(chunk) - 8 * lane() < WIDTH; }

  // The values repeat after PERIOD elements.
  template <int PERIOD, class T> DEVICE Vector<T, CHUNKS> read(const T* values) const {
    Vector<T, CHUNKS> v = {};
    UNROLL for (int c = 0; c < CHUNKS; c++)
      if (has(c)) v.chunks[c] = *(const Several<T, 8>*)(values + (PERIOD < WIDTH ? at(c) % PERIOD : at(c)));
    return v;
  }

  template <class T, class V> DEVICE void write(T* values, const V& v) const {
    UNROLL for (int c = 0; c < CHUNKS; c++) if (has(c)) {
      Several<T, 8> eight;
      UNROLL for (int i = 0; i < 8; i++) narrow(element(v, c, i), eight.at[i]);
      *(Several<T, 8>*)(values + at(c)) = eight;
    }
  }

  template <auto FUNCTION, class... V> DEVICE Floats apply(const V&... v) const {
    Floats result = {};
    UNROLL for (int c = 0; c < CHUNKS; c++) if (warp_has(c))
      UNROLL for (int i = 0; i < 8; i++) result.chunks[c].at[i] = FUNCTION(element(v, c, i)...);
    return result;
  }

  // Divides each SIZE elements by their root mean square. Each call needs its own `sums`.
  template <int SIZE, class V> DEVICE Floats normalise(const V& v, float epsilon, float* sums) const {
    float squares[CHUNKS] = {};
    UNROLL for (int c = 0; c < CHUNKS; c++) if (has(c))
      UNROLL for (int i = 0; i < 8; i++) squares[c] = fmaf(element(v, c, i), element(v, c, i), squares[c]);
    if constexpr (SIZE == WIDTH) {
      float total = 0;
      UNROLL for (int c = 0; c < CHUNKS; c++) total += squares[c];
      if (warp_has(0)) total = lanes_sum<32>(total);
      if (lane() == 0) sums[warp()] = total;
      __syncthreads();
      total = 0;
      UNROLL for (int w = 0; w < WARPS; w++) if (w * 256 < WIDTH) total += sums[w];
      UNROLL for (int c = 0; c < CHUNKS; c++) squares[c] = total;
    } else {
      UNROLL for (int c = 0; c < CHUNKS; c++) squares[c] = lanes_sum<SIZE / 8>(squares[c]);
    }
    Floats result = {};
    UNROLL for (int c = 0; c < CHUNKS; c++) if (warp_has(c)) {
      const float factor = rsqrtf(fmaf(squares[c], 1.f / SIZE, epsilon));
      UNROLL for (int i = 0; i < 8; i++) result.chunks[c].at[i] = element(v, c, i) * factor;
    }
    return result;
  }

  // Rows of a table, one after another. `index(n)` names the nth. BITS is 0 for plain values.
  template <int ROWS, int COLUMNS, int BITS, int BLOCK, int OFFSET_BITS, class T, class Scale, class Index>
  DEVICE Floats look_up(const T* values, const Scale* scales, const void* offsets, Index index) const {
    Floats result = {};
    UNROLL for (int c = 0; c < CHUNKS; c++) if (has(c)) {
      const u64 start = (u64)row_within(index(at(c) / COLUMNS), ROWS) * COLUMNS + at(c) % COLUMNS;
      float* to = result.chunks[c].at;
      if constexpr (BITS == 0) {
        const Several<T, 8> eight = *(const Several<T, 8>*)(values + start);
        UNROLL for (int i = 0; i < 8; i++) to[i] = widen(eight.at[i]);
      } else {
        const u64 codes = BITS == 4 ? ((const u32*)values)[start / 8] : ((const u64*)values)[start / 8];
        const float scale = widen(scales[start / BLOCK]);
        UNROLL for (int i = 0; i < 8; i++)
          to[i] = ((int)(codes >> BITS * i & (1 << BITS) - 1) - (1 << BITS) / 2) * scale;
        if constexpr (OFFSET_BITS > 0) {
          typedef Offsets<Scale, BITS, BLOCK, OFFSET_BITS> Offset;
          const u8* row = (const u8*)offsets + start / COLUMNS * CEILING(COLUMNS / BLOCK * OFFSET_BITS, 8);
          const float total = Offset::total(Offset::read((const typename Offset::Stored*)row, at(c) % COLUMNS / BLOCK), scale);
          UNROLL for (int i = 0; i < 8; i++) to[i] = fmaf(total, 1.f / BLOCK, to[i]);
        }
      }
    }
    return result;
  }
};

// A job that only computes a vector. Each block takes one span of one token.
template <class Job> struct VectorJob {
  typedef NormSums<Job::NORMS> Shared;
  static constexpr int SPANS = CEILING(Job::WIDTH, Job::CHUNKS * CHUNK);

  template <class Compute> static DEVICE void run(Shared& shared, int block, const Step* step, Compute compute) {
    if (block / SPANS >= step->num_tokens) return;
    compute(Span<Job::WIDTH, Job::CHUNKS>{block / SPANS, block % SPANS * Job::CHUNKS * CHUNK, true}, shared);
  }
};
