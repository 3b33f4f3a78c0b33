// A matmul's inputs, in the form that its inner loop reads.
//
// For quantised weights, each piece of 32 inputs is rounded to 16-bit integers, with its own scale (`step`).
// The low and high bytes are stored apart, as two "planes", so that 8-bit dot products can be used. A
// piece's integer sum is exact, and so is the same whether or not tensor cores compute it.

// The position of a piece's kth code among its 32, in the weight layout that interleaves INTERLEAVE rows.
// onnxruntime's MatMulNBits keeps the codes in order. Its QMoE permutes them to suit NVIDIA's tensor cores.
template <int INTERLEAVE> DEVICE int stored_at(int k) {
  if (INTERLEAVE == 4) return k % 8 / 2 * 8 + k % 2 * 4 + k / 8;
  if (INTERLEAVE == 2) return k / 16 * 16 + k % 8 / 2 * 4 + k % 2 * 2 + k % 16 / 8;
  return k;
}

struct alignas(8) Rounding {
  float step;
  int start;  // -midpoint * (the sum of the piece's integers). Adding it centres the unsigned codes on zero.
};

// The layout for several tokens: `byte_mma`'s B fragments, so that one load gives a lane two pieces.
template <int PIECES, int BITS, int TOKENS> struct Planes {
  struct Pair {
    Several<u32, 4> words[32];  // One for each lane: [token % 4][plane][place]. Two words of each piece.
    Several<Rounding, 2> roundings[4];
  };
  Pair pairs[PIECES / 2][TOKENS / 4];

  DEVICE u32& word(int token, int piece, int plane, int index) {
    const int place = BITS == 4 ? index / 2 : index % 4, second = BITS == 4 ? index % 2 : index / 4;
    return pairs[piece / 2][token / 4].words[token % 4 * 8 + plane * 4 + place].at[piece % 2 * 2 + second];
  }
  DEVICE Rounding& rounding(int token, int piece) { return pairs[piece / 2][token / 4].roundings[token % 4].at[piece % 2]; }
};

// The layout for one token, as `piece_dots` reads it.
template <int PIECES, int BITS> struct Planes<PIECES, BITS, 1> {
  Several<u32, 4> words[2][PIECES][2];  // [first or last 16 inputs][piece][low or high plane]
  Rounding roundings[PIECES];

  DEVICE u32& word(int, int piece, int plane, int index) { return words[index / 4][piece][plane].at[index % 4]; }
  DEVICE Rounding& rounding(int, int piece) { return roundings[piece]; }
  DEVICE const Rounding& rounding(int, int piece) const { return roundings[piece]; }
  DEVICE const uint4* planes(int piece) const { return (const uint4*)words[0][piece]; }
};

// The pieces to allocate for `width` inputs. A row's last unit may read past the end, and ignores that data.
__device__ constexpr int room_for(int width) { return CEILING(width, 64) * 2 + 32; }

template <int WIDTH, int BITS, int INTERLEAVE, int TOKENS> struct Inputs : Planes<room_for(WIDTH), BITS, TOKENS> {
  static constexpr int ROOM = room_for(WIDTH), LARGEST = 127 * 256;

  // The byte at which to store a piece's kth input, to line up with its code. Four-bit codes are
  // unpacked a word at a time: first the low nibbles, then the high nibbles.
  static DEVICE int byte_of(int k) {
    const int at = stored_at<INTERLEAVE>(k);
    return BITS == 4 ? at / 8 * 8 + at % 2 * 4 + at % 8 / 2 : at;
  }

  template <class S, class V> DEVICE void write(const S& span, int token, const V& v) {
    UNROLL for (int c = 0; c < sizeof(typename S::Floats) / 32; c++) if (span.warp_has(c)) {
      // Magnitudes are compared as integers, so that a NaN or infinity wins and propagates through `step`.
      u32 largest = __float_as_uint(1e-30f);
      UNROLL for (int i = 0; i < 8; i++) largest = max(largest, __float_as_uint(element(v, c, i)) & ~0u >> 1);
      const float step = __uint_as_float(lanes_max<4>(largest)) * (1.f / LARGEST), per = __fdividef(1, step);
      const int piece = (u32)span.at(c) / 32, quarter = lane() % 4;
      u32 rounded[8], sum = 0;
      UNROLL for (int i = 0; i < 8; i++) {
        // Adding 1.5 * 2^23 leaves the rounded integer in the lowest bits. Both bytes must be signed:
        // the extra 128 rounds the high byte, and flipping the low byte's top bit later subtracts it again.
        const u32 bits = __float_as_uint(fmaf(element(v, c, i), per, 12582912.f + 128));
        sum += rounded[INTERLEAVE > 1 ? i : byte_of(i)] = bits;
      }
      sum = lanes_sum<4>(sum) - 32 * 0x4b400080u;
      if (!span.has(c)) continue;
      if constexpr (INTERLEAVE == 1) UNROLL for (int i = 0; i < 2; i++) {
        const u32* four = rounded + 4 * i;
        const u32 first = __byte_perm(four[0], four[1], 0x5140), last = __byte_perm(four[2], four[3], 0x5140);
        this->word(token, piece, 0, 2 * quarter + i) = __byte_perm(first, last, 0x5410) ^ 0x80808080;
        this->word(token, piece, 1, 2 * quarter + i) = __byte_perm(first, last, 0x7632);
      } else UNROLL for (int i = 0; i < 8; i++) {
        const int at = byte_of(8 * quarter + i);
        ((u8*)&this->word(token, piece, 0, at / 4))[at % 4] = rounded[i] ^ 0x80;
        ((u8*)&this->word(token, piece, 1, at / 4))[at % 4] = rounded[i] >> 8;
      }
      if (quarter == 0) this->rounding(token, piece) = {step, (int)(0 - (sum << (BITS - 1)))};
    }
  }
};

// For unquantised weights, the inputs stay in floats.
template <int WIDTH, int TOKENS> struct Inputs<WIDTH, 0, 1, TOKENS> {
  alignas(16) float values[TOKENS][WIDTH];
  template <class S, class V> DEVICE void write(const S& span, int token, const V& v) { span.write(values[token], v); }
};
