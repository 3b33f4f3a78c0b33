// A matmul's inner loop: one warp multiplies a unit of weights by the inputs. matmul.cuh defines code,
// piece, line, unit and stage, platform.cuh defines quad and place, and inputs.cuh describes the inputs.

DEVICE void leave(float& to, float sum, bool adds) { to = adds ? to + sum : sum; }

// A line's layout in shared memory. CODE_BITS is 0 for floats. BLOCK codes (a quantisation block) share
// a scale. OFFSET_BITS is as for `Offsets` in vectors.cuh, or 0 if there are no offsets.
template <class ValueType, class ScaleType, int CODE_BITS, int BLOCK, int OFFSET_BITS> struct alignas(16) LineOf {
  typedef ValueType Value;
  static constexpr int BITS = CODE_BITS, PIECE = BITS ? 32 : 8, PIECE_BYTES = BITS ? 4 * BITS : 8 * sizeof(Value);
  static constexpr int PIECES = 128 / PIECE_BYTES, SHARING = BITS ? CEILING(BLOCK, 32) : PIECES, SCALES = CEILING(PIECES, SHARING);
  static constexpr int PIECE_BLOCKS = BLOCK == 16 ? 2 : 1;
  static constexpr bool HAS_OFFSETS = OFFSET_BITS > 0;
  typedef Several<ScaleType, PIECE_BLOCKS> Scale;  // One piece's scales: two if BLOCK is 16.
  typedef Several<Scale, SCALES> Scales;           // One row's scales in this line.
  typedef Offsets<ScaleType, BITS, BLOCK, OFFSET_BITS> Offset;
  typedef Several<typename Offset::Stored, HAS_OFFSETS ? SCALES * OFFSET_BITS / 8 / sizeof(typename Offset::Stored) : 1> RowOffsets;

  uint4 values[16][8];
  u8 scales_and_offsets[16 * (sizeof(Scales) + SCALES * OFFSET_BITS / 8)];

  // Byte offsets within the line. Each row's 16-byte vectors are XOR-swizzled, to avoid bank conflicts.
  static DEVICE u32 offset(int row, int sixteen) { return 128 * row + 16 * (sixteen ^ (row % 2 * 4 + row / 2 % 4)); }
  static DEVICE u32 scales_offset(int row) { return sizeof(values) + row * sizeof(Scales); }
  static DEVICE u32 offsets_offset(int row) { return scales_offset(16) + row * sizeof(RowOffsets); }

  // If BLOCK is 16, a piece is multiplied once for each of its two quantisation blocks. This replaces the
  // other block's codes by the midpoint, which means zero, so the piece's `Rounding::start` is right both times.
  static DEVICE u32 of_block(int block, int own_block, u32 codes) {
    return PIECE_BLOCKS == 1 || block == own_block ? codes : 0x01010101u << (BITS + 7) % 8;
  }

  // Adds the offset's term: the offset per weight times the sum of the piece's inputs, recovered from `start`.
  static DEVICE float with_offset(float sum, const Rounding& rounding, float offset, float scale) {
    const float inputs = rounding.start * rounding.step * (-2.f / (BLOCK << BITS));
    return fmaf(inputs, Offset::total(offset, scale), sum);
  }
};

// The four 4-bit codes in the low (`which` is 0) or high nibbles of a word's bytes.
DEVICE u32 nibbles(u32 word, int which) { return word >> 4 * which & 0x0f0f0f0f; }

// `take` loads a unit into registers from the shared memory at offset `stage`, which can then be refilled.
// `multiply` computes the unit's dot products with the inputs from piece `first` on, and stores them in
// `to`, or adds them if `adds`. The row ends after `left` more pieces, which is at least LEAST_LEFT.
//
// This version is for float weights, or for codes with one token. Each lane of a quad takes every fourth piece.
template <class Line, int LINES, int LEAST_LEFT, class Input, int TOKENS, bool BY_TOKEN = (TOKENS > 1 && Line::BITS > 0)>
struct InnerLoop {
  static constexpr int EACH = Line::PIECES / 4, OWN = LINES * EACH, WORDS = Line::PIECE_BYTES / 4;
  Several<u32, 4> words[OWN][2][WORDS / 4];
  typename Line::Scale scales[OWN][2];
  float offsets[OWN][2];
  // The byte offsets in a line of this lane's first weights and first scale.
  const u32 source = Line::offset(lane() / 4, lane() % 4 * WORDS / 4);
  const u32 scale_source = Line::scales_offset(lane() / 4) + lane() % 4 / Line::SHARING * sizeof(scales[0][0]);

  DEVICE void take(u32 stage) {
    UNROLL for (int i = 0; i < OWN; i++) UNROLL for (int half = 0; half < 2; half++) {
      const u32 line = i / EACH * sizeof(Line), piece = i % EACH * 4;
      UNROLL for (int j = 0; j < WORDS / 4; j++)
        words[i][half][j] = *shared_at<Several<u32, 4>>(stage + (source ^ 16 * (piece + j)), line + half * 8 * 128);
      if (Line::BITS) scales[i][half] = shared_at<typename Line::Scale>(stage + scale_source, line)[8 * half * Line::SCALES + piece / Line::SHARING];
      if constexpr (Line::HAS_OFFSETS) {
        const auto& own = shared_at<typename Line::RowOffsets>(stage + Line::offsets_offset(lane() / 4), line)[8 * half];
        offsets[i][half] = Line::Offset::read(own.at, (piece + lane() % 4) / Line::SHARING);
      }
    }
  }

  DEVICE void multiply(const Input& inputs, int first, int left, bool adds, float (&to)[TOKENS][16]) const {
    float sums[TOKENS][2] = {};
    UNROLL for (int i = 0; i < OWN; i++) {
      const bool exists = 4 * i + 3 < LEAST_LEFT || 4 * i + lane() % 4 < left;
      const int piece = first + lane() % 4 + 4 * i;
      auto word = [&](int half, int index) { return words[i][half][index / 4].at[index % 4]; };
      if constexpr (Line::BITS > 0) {
        UNROLL for (int block = 0; block < Line::PIECE_BLOCKS; block++) {
          u32 codes[2][8];
          UNROLL for (int half = 0; half < 2; half++) UNROLL for (int j = 0; j < 8; j++)
            codes[half][j] = Line::of_block(block, j / 4, Line::BITS == 4 ? nibbles(word(half, j / 2), j % 2) : word(half, j));
          const Rounding rounding = inputs.rounding(0, piece);
          int dots[2];
          piece_dots(codes, inputs.planes(piece), 2 * Input::ROOM, rounding.start, dots);
          UNROLL for (int half = 0; half < 2; half++)
            sums[0][half] = fmaf(dots[half] * (exists ? rounding.step : 0), exists ? widen(scales[i][half].at[block]) : 0, sums[0][half]);
          if constexpr (Line::HAS_OFFSETS) if (exists) UNROLL for (int half = 0; half < 2; half++)
            sums[0][half] = Line::with_offset(sums[0][half], rounding, offsets[i][half], widen(scales[i][half].at[0]));
        }
      } else if (exists) UNROLL for (int t = 0; t < TOKENS; t++) {
        const Several<float, 8> x = *(const Several<float, 8>*)&inputs.values[t][8 * piece];
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int j = 0; j < 8; j++) {
          float weight;
          if constexpr (WORDS == 4) weight = widen(typename Line::Value{(u16)(word(half, j / 2) >> j % 2 * 16)});
          else weight = __uint_as_float(word(half, j));
          sums[t][half] = fmaf(weight, x.at[j], sums[t][half]);
        }
      }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int half = 0; half < 2; half++) {
      const float sum = lanes_sum<4>(sums[t][half]);
      if (lane() % 4 == 0) leave(to[t][8 * half + lane() / 4], sum, adds);
    }
  }
};

// The version for codes with several tokens. Each mma multiplies one piece, and its 8 columns are the low
// and high bytes of 4 tokens' inputs. The lane in place p gets token p's results. It keeps four accumulators,
// so that it sums in the same order as a quad's four lanes do in the version above.
template <class Line, int LINES, int LEAST_LEFT, class Input, int TOKENS>
struct InnerLoop<Line, LINES, LEAST_LEFT, Input, TOKENS, true> {
  static constexpr int SIXTEENS = Line::PIECE_BYTES / 16;  // 16-byte vectors in a piece.
  typedef typename Line::Scales Scales;
  typedef typename Line::RowOffsets RowOffsets;
  u32 words[8 * LINES][2];
  Scales scales[LINES][2];
  RowOffsets offsets[LINES][2];
  const u32 source = Line::offset(lane() / 4, 0) + lane() % 4 * 4;

  DEVICE void take(u32 stage) {
    UNROLL for (int line = 0; line < LINES; line++) UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 8; i++) words[8 * line + i][half] = *shared_at<u32>(stage + (source ^ 16 * i), line * sizeof(Line) + half * 8 * 128);
      scales[line][half] = shared_at<Scales>(stage + Line::scales_offset(lane() / 4), line * sizeof(Line))[8 * half];
      if constexpr (Line::HAS_OFFSETS) offsets[line][half] = shared_at<RowOffsets>(stage + Line::offsets_offset(lane() / 4), line * sizeof(Line))[8 * half];
    }
  }

  DEVICE void multiply(const Input& inputs, int first, int left, bool adds, float (&to)[TOKENS][16]) const {
    float sums[TOKENS / 4][2][4] = {};
    UNROLL for (int pair = 0; pair < LINES * Line::PIECES / 2; pair++) UNROLL for (int four = 0; four < TOKENS / 4; four++) {
      const typename Input::Pair& both = (inputs.pairs + first / 2)[pair][four];
      const Several<u32, 4> bytes = both.words[lane()];
      const Several<Rounding, 2> roundings = both.roundings[lane() % 4];
      UNROLL for (int i = 0; i < 2; i++) UNROLL for (int block = 0; block < Line::PIECE_BLOCKS; block++) {
        const int piece = 2 * pair + i, line = piece / Line::PIECES, at = piece % Line::PIECES / Line::SHARING;
        u32 codes[4];
        UNROLL for (int j = 0; j < 4; j++)
          codes[j] = Line::BITS == 4 ? Line::of_block(block, lane() % 4 / 2, nibbles(words[piece][j % 2], j / 2))
                                     : Line::of_block(block, j / 2, words[SIXTEENS * piece + j / 2][j % 2]);
        int dots[4] = {};
        byte_mma(codes, {bytes.at[2 * i], bytes.at[2 * i + 1]}, dots);
        if (piece < LEAST_LEFT || piece < left) UNROLL for (int half = 0; half < 2; half++) {
          const float dot = dots[2 * half] + 256 * dots[2 * half + 1] + roundings.at[i].start;
          const float scale = widen(scales[line][half].at[at].at[block]);
          float& sum = sums[four][half][piece % 4];
          sum = fmaf(dot * roundings.at[i].step, scale, sum);
          if constexpr (Line::HAS_OFFSETS) sum = Line::with_offset(sum, roundings.at[i], Line::Offset::read(offsets[line][half].at, at), scale);
        }
      }
    }
    UNROLL for (int four = 0; four < TOKENS / 4; four++) UNROLL for (int half = 0; half < 2; half++) {
      const float* own = sums[four][half];
      leave(to[4 * four + lane() % 4][8 * half + lane() / 4], (own[0] + own[1]) + (own[2] + own[3]), adds);
    }
  }
};
