// Multiplies a matrix by the vectors of a few tokens, with a fused prologue and epilogue.
//
// The matrix has a row for each output. Its elements are floats or "codes" (quantised unsigned integers).
//
//   piece   32 consecutive codes of a row, or 8 floats.
//   tile    16 rows. A gated MLP's tile has 8 gate rows and the 8 matching up rows.
//   line    128 bytes of each of a tile's rows, with their scales and any offsets.
//   unit    LINES consecutive lines of a tile. One warp multiplies a unit, and puts its sums in shared memory.
//   stage   A shared memory buffer for one unit. Each warp keeps STAGES units in flight, and starts
//           to fetch them before the previous kernel has produced the input.
//
// Tiles go to blocks round-robin, and so do a block's units to its warps. Quad q of a warp (see
// platform.cuh) handles rows q and q + 8. A unit's piece i adds to accumulator i % 4. The order of
// summation thus depends only on LINES, so a token's result is the same in any batch.
//
// With one token, every block computes the input vector itself (INLINE), which saves a launch.
// Otherwise an earlier kernel wrote it to global memory, and blocks copy it if it fits (HOLDS_INPUT).
// With MoE experts, or rows picked by id (NAMES_ROWS), tokens use different rows and so get separate blocks.
//
// `Job` is a struct of constants that jobs.py generates. Dynamic shared memory holds the warps' stages,
// then the input, then the units' sums.

struct MatmulArguments {
  const void* values[2];  // For a tile's first and last 8 rows.
  const void* scales[2];
  const void* offsets[2];
  const void* inputs;     // An `Inputs` struct, or null if INLINE.
  const float* choices;   // The router's score for each expert, or the ids of the rows to use.
  float* outputs;
};

template <class Job> struct Matmul {
  static constexpr int BITS = Job::BITS, TOKENS = Job::TOKENS, INTERLEAVE = Job::INTERLEAVE;
  typedef LineOf<typename Job::Value, typename Job::Scale, BITS, Job::BLOCK, Job::OFFSET_BITS> Line;
  static constexpr int PIECES = Job::COLUMNS / Line::PIECE, ROW_BYTES = PIECES * Line::PIECE_BYTES;
  static constexpr int LINES = Job::LINES, STAGE_BYTES = LINES * sizeof(Line), UNIT_PIECES = LINES * Line::PIECES;
  static constexpr int PARTS = CEILING(PIECES, UNIT_PIECES);              // Units along a row.
  static constexpr int LAST_PIECES = PIECES - (PARTS - 1) * UNIT_PIECES;  // In the last of them.
  static constexpr int SLOTS = Job::SUMS ? Job::CHOSEN : 1;  // Experts that are summed into each output.
  static constexpr int TILE_UNITS = SLOTS * PARTS, TILE_OUTPUTS = Job::GATED ? 8 : 16;
  // A row has ROW_SUMS partial sums: one per unit or, to save shared memory, one per warp.
  static constexpr int ROW_SUMS = Job::ROW_SUMS, TILE_SUMS = SLOTS * ROW_SUMS;
  static_assert(ROW_SUMS == PARTS || ROW_SUMS == WARPS, "");
  static constexpr int TILES = CEILING(Job::OUTPUTS, TILE_OUTPUTS);
  typedef Inputs<SLOTS * Job::COLUMNS, BITS, INTERLEAVE, TOKENS> Input;
  typedef float Sums[TOKENS][16];
  static constexpr int INPUT_AT = WARPS * Job::STAGES * STAGE_BYTES;
  static constexpr int SUMS_AT = INPUT_AT + (Job::HOLDS_INPUT ? sizeof(Input) : 0);
  static_assert(SUMS_AT + CEILING(TILES, Job::BLOCKS) * TILE_SUMS * sizeof(Sums) <= Job::SHARED_BYTES, "");

  // The next kernel begins by prefetching weights, which would compete with this kernel's first loads.
  // So each warp sums UNITS_BEFORE_OVERLAP units before it lets the next kernel start.
  static constexpr bool IS_SHORT = Job::UNITS_BEFORE_OVERLAP == 0;

  struct Shared {
    NormSums<Job::NORMS> norms;
    Routing<Job::EXPERTS ? Job::EXPERTS : 1, Job::CHOSEN> routing;
  };

  Shared& shared;
  const MatmulArguments& arguments;
  const int block, token;

  static DEVICE int slot_of(u32 unit) { return unit % TILE_UNITS / PARTS; }
  static DEVICE Sums* sums() { return shared_at<Sums>(SUMS_AT); }

  // The matrix row that is row 8 * half + within of this unit's tile.
  DEVICE int row_of(u32 unit, int half, int within) const {
    const int first = (block + unit / TILE_UNITS * Job::BLOCKS) * TILE_OUTPUTS;
    int output = first + (Job::GATED ? 0 : 8 * half) + within;
    if (Job::OUTPUTS % TILE_OUTPUTS) output = min(output, Job::OUTPUTS - 1);
    if constexpr (Job::NAMES_ROWS) return row_within(arguments.choices[token * Job::CHOICES_PITCH + output], Job::ROWS);
    if constexpr (Job::EXPERTS > 0) {
      constexpr int EACH = Job::SUMS ? Job::OUTPUTS : Job::OUTPUTS / Job::CHOSEN;
      const int slot = Job::SUMS ? slot_of(unit) : first / EACH;
      output *= Job::ROW_STEP;
      output += shared.routing.chosen[slot] * (Job::ROWS / Job::EXPERTS) - (Job::SUMS ? 0 : slot * EACH * Job::ROW_STEP);
    }
    return output + (half ? Job::LAST_HALF_ROW : Job::FIRST_HALF_ROW);
  }

  // Starts copying a unit's weights to a stage. Each copy moves 16 bytes per lane, or four rows of a line.
  // In an interleaved layout, INTERLEAVE rows alternate in global memory, two pieces at a time.
  DEVICE void fetch_values(u32 unit, u32 stage) const {
    constexpr int RUN = 8 / INTERLEAVE, SHARING = 8 * INTERLEAVE;  // In 16-byte vectors ("sixteens").
    const int first_row = lane() / SHARING * INTERLEAVE, row = first_row + lane() / RUN % INTERLEAVE;
    const int sixteen = lane() % SHARING / (RUN * INTERLEAVE) * RUN + lane() % RUN, part = unit % PARTS;
    UNROLL for (int half = 0; half < 2; half++) {
      const int first = row_of(unit, half, first_row);
      const u8* values = (const u8*)arguments.values[half] + (long long)first * ROW_BYTES + (part * LINES * SHARING + lane() % SHARING) * 16;
      const long long apart = Job::NAMES_ROWS || Job::OUTPUTS % TILE_OUTPUTS ? row_of(unit, half, first_row + 4) - first : 4 * Job::ROW_STEP;
      UNROLL for (int line = 0; line < LINES; line++) UNROLL for (int i = 0; i < 2; i++) {
        constexpr int LAST_BYTES = LAST_PIECES * Line::PIECE_BYTES;
        if (128 * line + 128 <= LAST_BYTES || part < PARTS - 1 || 128 * line + 16 * sixteen < LAST_BYTES)
          copy_ahead<16, Job::EVICTS_FIRST>(shared_at<u8>(stage + Line::offset(row + 4 * i, sixteen), line * sizeof(Line) + half * 8 * 128),
                         values + i * apart * ROW_BYTES + line * 128 * INTERLEAVE);
      }
    }
  }

  // Starts copying a unit's scales or offsets. Two lanes share a row, and use the widest aligned copy.
  template <bool OFFSETS> DEVICE void fetch_beside(u32 unit, u32 stage) const {
    constexpr int SIZE = OFFSETS ? Job::OFFSET_BITS : 8 * sizeof(typename Line::Scale);  // In bits.
    const auto& halves = OFFSETS ? arguments.offsets : arguments.scales;
    constexpr int PITCH = CEILING(PIECES / Line::SHARING * SIZE, 8), BYTES = Line::SCALES * SIZE / 8;
    constexpr int EACH = (PITCH | BYTES | 16) & -(PITCH | BYTES | 16);
    const u8* stored = (const u8*)(lane() & 8 ? halves[1] : halves[0]) + (long long)row_of(unit, lane() / 8 % 2, lane() % 8) * PITCH;
    UNROLL for (int i = 0; i < LINES * BYTES; i += 2 * EACH) {
      const u32 own = i + lane() / 16 * EACH, line = own / BYTES;
      const u32 first = (unit % PARTS * LINES + line) * Line::PIECES / Line::SHARING;
      const u32 start = (SIZE < 8 ? first / 2 : first * (u64)(SIZE / 8)) + own % BYTES;
      if (line < LINES && start < PITCH) {
        u8* const to = shared_at<u8>(stage + (OFFSETS ? Line::offsets_offset(lane() % 16) : Line::scales_offset(lane() % 16)) + line * sizeof(Line) + own % BYTES);
        if constexpr (EACH == 1) *to = stored[start];
        else copy_ahead<EACH, Job::EVICTS_FIRST>(to, stored + start);
      }
    }
  }

  DEVICE void fetch(u32 unit, u32 units, u32 stage) const {
    if (unit < units) {
      fetch_values(unit, stage);
      if constexpr (BITS > 0) fetch_beside<false>(unit, stage);
      if constexpr (Line::HAS_OFFSETS) fetch_beside<true>(unit, stage);
    }
    end_copies();
  }

  DEVICE float total(int own_tile, int t, int row) const {
    float sum = 0;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      float own = 0;
      UNROLL for (int part = 0; part < ROW_SUMS; part++) own += sums()[own_tile * TILE_SUMS + slot * ROW_SUMS + part][t][row];
      sum += Job::SUMS ? own * shared.routing.shares[slot] : own;
    }
    return sum;
  }

  // `prologue(span, norms)` computes a span of the input (see vectors.cuh), and calls `wait_for_previous`.
  // `epilogue(a, b, n)` computes output n from its row's dot product `a` and, if GATED, the other row's `b`.
  template <class Prologue, class Epilogue>
  static DEVICE void run(Shared& shared, int index, const Step* step, const MatmulArguments& arguments,
                         Prologue prologue, Epilogue epilogue) {
    const Matmul self = {shared, arguments, index % Job::BLOCKS, Job::EXPERTS || Job::NAMES_ROWS ? index / Job::BLOCKS : 0};
    if (self.token > 0 && self.token >= step->num_tokens) return;
    const int own_tiles = CEILING(TILES - self.block, Job::BLOCKS), units = own_tiles * TILE_UNITS;
    const int count = TOKENS == 1 ? 1 : step->num_tokens;

    Input* const held = shared_at<Input>(INPUT_AT);
    const Input* const prepared = (const Input*)arguments.inputs + self.token;
    auto take_input = [&] {
      if constexpr (Job::INLINE) {
        constexpr int WIDTH = SLOTS * Job::COLUMNS;
        NO_UNROLL for (int first = 0; first < WIDTH; first += Job::CHUNKS * CHUNK) {
          const Span<WIDTH, Job::CHUNKS> span = {self.token, first, self.block == 0, IS_SHORT};
          held->write(span, 0, prologue(span, shared.norms));
        }
      } else {
        wait_for_previous(IS_SHORT);
        if (!Job::HOLDS_INPUT) return;
        for (int i = thread(); i < sizeof(Input) / 16; i += THREADS) copy_ahead<16>((uint4*)held + i, (const uint4*)prepared + i);
        end_copies();
        wait_for_copies<0>();
      }
    };

    // Weights are normally fetched before the input exists. That is impossible if the previous kernel picks
    // the rows. The input is then loaded first, so that its loads do not queue behind the weights'.
    constexpr bool IS_CHOSEN_LATE = Job::NAMES_ROWS || (Job::EXPERTS > 0 && !Job::SUMS);
    const float* const scores = arguments.choices + self.token * Job::CHOICES_PITCH;
    if (IS_CHOSEN_LATE) wait_for_previous(IS_SHORT);
    const float first_score = thread() < Job::EXPERTS ? load_fresh(scores + thread()) : 0;
    if (IS_CHOSEN_LATE) take_input();
    if constexpr (Job::EXPERTS > 0) shared.routing.choose(first_score, scores);
    const u32 first_stage = warp() * Job::STAGES * STAGE_BYTES;
    NO_UNROLL for (int i = 0; i < Job::STAGES; i++) self.fetch(warp() + i * WARPS, units, first_stage + i * STAGE_BYTES);
    if (!IS_CHOSEN_LATE) take_input();
    if (Job::HOLDS_INPUT) __syncthreads();

    InnerLoop<Line, LINES, LAST_PIECES, Input, TOKENS> inner;
    NO_UNROLL for (u32 unit = warp(); unit < units; unit += WARPS) {
      const u32 stage = first_stage + unit / WARPS % Job::STAGES * STAGE_BYTES, first = unit % PARTS * UNIT_PIECES;
      if (!IS_SHORT && unit >= Job::UNITS_BEFORE_OVERLAP * WARPS) let_next_start();
      wait_for_copies<Job::STAGES - 1>();
      inner.take(stage);
      sync_warp();
      self.fetch(unit + Job::STAGES * WARPS, units, stage);
      const u32 place = ROW_SUMS == PARTS ? unit : unit / PARTS * ROW_SUMS + unit % PARTS % ROW_SUMS;
      inner.multiply(Job::HOLDS_INPUT ? *held : *prepared, slot_of(unit) * PIECES + first, PIECES - first,
                     unit % PARTS >= ROW_SUMS, sums()[place]);
    }
    __syncthreads();

    for (int i = thread(); i < own_tiles * TOKENS * TILE_OUTPUTS; i += THREADS) {
      const int row = i % TILE_OUTPUTS, t = i / TILE_OUTPUTS % TOKENS, own_tile = i / (TILE_OUTPUTS * TOKENS);
      const int output = (self.block + own_tile * Job::BLOCKS) * TILE_OUTPUTS + row;
      if (output < Job::OUTPUTS && t < count) {
        const float a = self.total(own_tile, t, row), b = Job::GATED ? self.total(own_tile, t, row + 8) : 0;
        arguments.outputs[(self.token + t) * Job::OUTPUTS_PITCH + output] = epilogue(a, b, output);
      }
    }
  }
};
