// Operations on one token's vectors, held in a block's registers. expressions.py builds the code between
// two matmuls from these: norms, residual additions, embedding lookups and so on.
//
// A thread holds 8 consecutive elements, and all the block's threads together hold one "chunk". A `Span`
// is the chunks that are computed at once. It covers the whole vector if a norm needs that.

constexpr int CHUNK = 8 * THREADS;

template <class T, int CHUNKS> struct Vector { Several<T, 8> chunks[CHUNKS]; };

DEVICE float element(float scalar, int, int) { return scalar; }
template <class T, int CHUNKS> DEVICE float element(const Vector<T, CHUNKS>& v, int chunk, int i) {
  return widen(v.chunks[chunk].at[i]);
}

// Reads the offset of an asymmetric quantisation block of BLOCK weights. `total` gives the offset summed
// over the block, so each weight gets total / BLOCK. If OFFSET_BITS equals BITS, the stored value is a packed
// zero point, which replaces the midpoint of the codes. Otherwise it is that total, in the scale's type.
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
  int first;   // The index of the span's first element.
  bool keeps;  // Several blocks may compute the same span. Only this one stores results for later kernels.
  bool lets_next_start = true;  // The argument for `wait_for_previous`.

  DEVICE int at(int chunk) const { return first + chunk * CHUNK + 8 * thread(); }
  DEVICE bool has(int chunk) const { return at(chunk) < WIDTH; }
  // Warps with no elements skip the arithmetic.
  DEVICE bool warp_has(int chunk) const { return at(chunk) - 8 * lane() < WIDTH; }

  // Loads the span from `values`, whose PERIOD elements are repeated to fill WIDTH.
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

  // An unweighted RMS norm of each group of SIZE elements. Each call needs its own shared memory for `sums`.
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

  // Gathers, dequantises and concatenates table rows. `index(n)` is the nth row's id. BITS is 0 if unquantised.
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

// Computes a vector expression that is not fused into a matmul. Each block takes one span of one token.
template <class Job> struct VectorJob {
  typedef NormSums<Job::NORMS> Shared;
  static constexpr int SPANS = CEILING(Job::WIDTH, Job::CHUNKS * CHUNK);

  template <class Compute> static DEVICE void run(Shared& shared, int block, const Step* step, Compute compute) {
    if (block / SPANS >= step->num_tokens) return;
    compute(Span<Job::WIDTH, Job::CHUNKS>{block / SPANS, block % SPANS * Job::CHUNKS * CHUNK, true}, shared);
  }
};
