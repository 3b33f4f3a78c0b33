// Split-KV (flash-decoding) attention for one token, over its sequence's KV cache in one layer.
//
// The visible cache rows are cut into tiles of TILE rows, starting at the first visible row, and the
// tiles go round-robin to SPLITS blocks. So the order of summation depends only on the token's position.
// A block serves up to 8 query heads of one KV head, and reads each row once for all of them.
// merge.cuh combines the blocks' results.
//
// Both matmuls use tensor cores, with the query heads as the mma's 8 columns. Unused columns hold
// garbage, which is never stored. platform.cuh defines quad and place.
//
//   `score`  K times Q. A warp takes 16 keys, and one of PARTS slices of the head dimension.
//   `mix`    V times the softmax weights. A warp takes all the tile's rows, and 8 * EACH elements of the
//            head dimension. Each quad has EACH of those, and its lane in place p has rows p, p + 4 and so on.
//
// Keys and values pass through shared memory, and each buffer is refilled as soon as it has been used.
// This step's own keys and values are not cached yet, so any block that needs them applies their norm and
// RoPE itself. One of those blocks also writes them to the cache.

struct HeadArguments {
  const float* source;
  const void* gain;  // The norm's weight.
  const float* cosines;
  const float* sines;
};

struct AttentionArguments {
  HeadArguments queries, keys, values;
  float* partial_sums;  // [token][head][split][element]
  float2* masses;       // [token][head][split]: the largest score, and the softmax denominator.
};

// The range of positions that a token attends to.
template <class Job> struct Visible {
  int first, end;
  DEVICE Visible(const Token& token) {
    end = token.position + Job::SEES_ITSELF;
    first = Job::WINDOW ? max(end - Job::WINDOW, 0) : 0;
  }
  DEVICE int tiles() const { return CEILING(end - first, Job::TILE); }
};

template <class Job> struct Attention {
  typedef typename Job::Stored Stored;
  static constexpr int SIZE = Job::HEAD_SIZE, TILE = Job::TILE, SPLITS = Job::SPLITS;
  static constexpr int GROUP = Job::HEADS / Job::KV_HEADS, SETS = CEILING(GROUP, 8);
  static constexpr int KEY_GROUPS = TILE / 16, LOADS = CEILING(CEILING(SIZE, 32), WARPS / KEY_GROUPS);
  static constexpr int PARTS = CEILING(SIZE, 32 * LOADS);
  static constexpr int EACH = SIZE <= 16 * WARPS ? 2 : SIZE <= 32 * WARPS ? 4 : 8;
  static constexpr int VALUE_WARPS = SIZE / (8 * EACH);
  static_assert(KEY_GROUPS <= WARPS && VALUE_WARPS * 8 * EACH == SIZE && WARPS >= 8, "");

  // In dynamic shared memory. Rows are padded to avoid bank conflicts.
  struct Tile {
    alignas(16) Stored keys[TILE][SIZE + 32], values[TILE][SIZE + 16], queries[8][SIZE + 32];
    alignas(16) Stored weights[8][TILE + 16];
    float scores[PARTS][8][TILE + 4], rescale[8];
  };
  static_assert(sizeof(Tile) <= Job::SHARED_BYTES, "");
  struct Shared {};
  typedef Several<u32, EACH / 2> Words;

  // One warp applies any RMS norm and RoPE to one head, and writes it to `to` and, unless null, to `copy`.
  // Each lane holds both elements of the pairs that it rotates.
  template <class Form> static DEVICE void prepare(const HeadArguments& from, int token, int head, Stored* to, Stored* copy) {
    constexpr int HALF = SIZE / 2, PAIRS = CEILING(HALF, 32);
    const float* source = from.source + token * Form::PITCH + head * SIZE;
    const typename Form::Gain* gain = (const typename Form::Gain*)from.gain;
    float x[PAIRS][2] = {}, gains[PAIRS][2], cosines[PAIRS], sines[PAIRS], squares = 0;
    if (Form::IS_NORMALISED) UNROLL for (int i = 0; i < PAIRS; i++) if (const int at = 32 * i + lane(); at < HALF)
      UNROLL for (int half = 0; half < 2; half++) gains[i][half] = widen(gain[at + half * HALF]);
    wait_for_previous();
    UNROLL for (int i = 0; i < PAIRS; i++) if (const int at = 32 * i + lane(); at < HALF) {
      UNROLL for (int half = 0; half < 2; half++) x[i][half] = source[at + half * HALF];
      if (Form::IS_ROTATED) {
        cosines[i] = from.cosines[token * Form::COSINES_PITCH + at];
        sines[i] = from.sines[token * Form::SINES_PITCH + at];
      }
    }
    UNROLL for (int i = 0; i < PAIRS; i++) squares = fmaf(x[i][0], x[i][0], fmaf(x[i][1], x[i][1], squares));
    const float factor = Form::IS_NORMALISED ? rsqrtf(fmaf(lanes_sum<32>(squares), 1.f / SIZE, Form::EPSILON)) : 1;
    UNROLL for (int i = 0; i < PAIRS; i++) if (const int at = 32 * i + lane(); at < HALF) {
      const float a = Form::IS_NORMALISED ? x[i][0] * factor * gains[i][0] : x[i][0];
      const float b = Form::IS_NORMALISED ? x[i][1] * factor * gains[i][1] : x[i][1];
      Stored low, high;
      narrow(Form::IS_ROTATED ? fmaf(a, cosines[i], -b * sines[i]) : a, low);
      narrow(Form::IS_ROTATED ? fmaf(b, cosines[i], a * sines[i]) : b, high);
      to[at] = low;
      to[at + HALF] = high;
      if (copy) { copy[at] = low; copy[at + HALF] = high; }
    }
  }

  // Starts copying a tile's first `cached` rows. If `seen` is positive, the rows from `seen` on are zeroed.
  template <int PITCH> static DEVICE void fetch(Stored (&to)[TILE][PITCH], const Stored* from, int cached, int seen) {
    UNROLL for (int i = 0; i < TILE * SIZE / 8; i += THREADS) {
      const u32 at = 8 * (i + thread()), row = at / SIZE;
      if (TILE * SIZE / 8 % THREADS && row >= TILE) break;
      if ((int)row < cached) copy_ahead<16>(&to[row][at % SIZE], from + at);
      else if ((int)row >= seen && seen > 0) *(uint4*)&to[row][at % SIZE] = {};
    }
    end_copies();
  }

  static DEVICE void score(Tile& shared) {
    const int part = warp() / KEY_GROUPS;
    if (part >= PARTS) return;
    float scores[4] = {};
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int element = (part * LOADS + i) * 32 + lane() % 4 * 8;
      auto read = [&](const Stored* from) { return element < SIZE ? *(const uint4*)(from + element) : uint4{}; };
      const int key = warp() % KEY_GROUPS * 16 + lane() / 4;
      const uint4 q = read(shared.queries[lane() / 4]), a = read(shared.keys[key]), b = read(shared.keys[key + 8]);
      tile_mma(Stored(), {a.x, b.x, a.y, b.y}, {q.x, q.y}, scores);
      tile_mma(Stored(), {a.z, b.z, a.w, b.w}, {q.z, q.w}, scores);
    }
    UNROLL for (int i = 0; i < 4; i++)
      shared.scores[part][lane() % 4 * 2 + i % 2][warp() % KEY_GROUPS * 16 + i / 2 * 8 + lane() / 4] = scores[i];
  }

  // Online softmax, with one warp per head. `top` is the running maximum, and `mass` this lane's running sum.
  static DEVICE void weigh(Tile& shared, int rows, float& top, float& mass) {
    constexpr int OWN = CEILING(TILE, 32);
    float scores[OWN], largest = top;
    UNROLL for (int i = 0; i < OWN; i++) {
      const int row = 32 * i + lane();
      float sum = 0;
      if (row < TILE) UNROLL for (int part = 0; part < PARTS; part++) sum += shared.scores[part][warp()][row];
      sum *= Job::SCALE;
      if constexpr (Job::SOFTCAP > 0) sum = Job::SOFTCAP * tanhf(sum / Job::SOFTCAP);
      scores[i] = row < rows ? sum : -3e38f;
      largest = fmaxf(largest, scores[i]);
    }
    largest = lanes_max<32>(largest);
    const float rescale = __expf(top - largest);
    if (lane() == 0) shared.rescale[warp()] = rescale;
    top = largest;
    mass *= rescale;
    UNROLL for (int i = 0; i < OWN; i++) if (const int row = 32 * i + lane(); row < TILE) {
      Stored weight;
      narrow(__expf(scores[i] - largest), weight);
      shared.weights[warp()][row / 16 * 16 + row % 4 * 4 + row % 16 / 4] = weight;
      mass += widen(weight);
    }
  }

  // Rescales `sums`, and adds the tile's weighted values.
  // sums[i] has the lane's elements 2i and 2i + 1, for two heads.
  static DEVICE void mix(Tile& shared, float (&sums)[EACH / 2][4]) {
    UNROLL for (int i = 0; i < EACH / 2; i++) UNROLL for (int j = 0; j < 4; j++) sums[i][j] *= shared.rescale[lane() % 4 * 2 + j % 2];
    UNROLL for (int group = 0; group < KEY_GROUPS; group++) {
      const auto weights = *(const Several<u32, 2>*)&shared.weights[lane() / 4][16 * group + lane() % 4 * 4];
      Words values[4];
      UNROLL for (int i = 0; i < 4; i++) values[i] = *(const Words*)&shared.values[16 * group + 4 * i + lane() % 4][(8 * warp() + lane() / 4) * EACH];
      UNROLL for (int i = 0; i < EACH / 2; i++) {
        const u32 a = values[0].at[i], b = values[1].at[i], c = values[2].at[i], d = values[3].at[i];
        const u32 by_element[4] = {__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x5410), __byte_perm(c, d, 0x7632)};
        tile_mma(Stored(), by_element, weights.at, sums[i]);
      }
    }
  }

  static DEVICE void run(Shared&, int block, const Step* step, int key_tensor, const AttentionArguments& arguments) {
    const int split = block % SPLITS, set = block / SPLITS % SETS, kv_head = block / (SPLITS * SETS) % Job::KV_HEADS;
    const int index = block / (SPLITS * SETS * Job::KV_HEADS);
    if (index > 0 && index >= step->num_tokens) return;
    const Token& token = step->tokens[index];
    const Visible<Job> visible(token);
    if (split > 0 && split >= visible.tiles()) return;
    const int first_head = kv_head * GROUP + 8 * set, heads = min(GROUP - 8 * set, 8);
    const int fresh = Job::WRITES ? token.fresh : 0, first_fresh = visible.end - fresh;
    const long long origin = ((long long)kv_head * token.rows[Job::CACHE_GROUP].pitch - token.rows[Job::CACHE_GROUP].start) * SIZE;
    Stored* const cached_keys = (Stored*)token.caches[key_tensor] + origin;
    Stored* const cached_values = (Stored*)token.caches[key_tensor + 1] + origin;

    Tile& shared = *shared_at<Tile>(0);
    auto fetch_keys = [&](int first) { fetch(shared.keys, cached_keys + first * SIZE, first_fresh - first, 0); };
    auto fetch_values = [&](int first) { fetch(shared.values, cached_values + first * SIZE, first_fresh - first, visible.end - first); };
    constexpr int STRIDE = SPLITS * TILE;
    const int start = visible.first + split * TILE;
    fetch_keys(start);
    fetch_values(start);

    float sums[EACH / 2][4] = {}, top = -1e38f, mass = 0;
    for (int first = start;; first += STRIDE) {
      // Each warp prepares one head at a time: this step's own keys and values that fall in the tile and, for
      // the first tile, the queries. Queries go last, so that a warp's second turn finds its instructions and
      // norm weights already cached.
      const int from = max(first, first_fresh), rows = min(visible.end - first, TILE);
      const int fresh_heads = Job::WRITES ? 2 * max(first + rows - from, 0) : 0;
      NO_UNROLL for (int i = warp(); i < fresh_heads + (first == start ? heads : 0); i += WARPS) {
        const int position = from + i / 2, source = index - (token.position - position), query = i - fresh_heads;
        const bool writes = source == index && set == 0;
        if (query >= 0) prepare<typename Job::Queries>(arguments.queries, index, first_head + query, shared.queries[query], nullptr);
        else if (!Job::WRITES) break;
        else if (i % 2 == 0) prepare<typename Job::Keys>(arguments.keys, source, kv_head, shared.keys[position - first], writes ? cached_keys + position * SIZE : nullptr);
        else prepare<typename Job::Values>(arguments.values, source, kv_head, shared.values[position - first], writes ? cached_values + position * SIZE : nullptr);
      }
      if (first == start) wait_for_previous();
      const bool has_next = first + STRIDE < visible.end;
      wait_for_copies<1>();
      __syncthreads();
      score(shared);
      __syncthreads();
      if (has_next) fetch_keys(first + STRIDE); else end_copies();
      if (warp() < heads) weigh(shared, rows, top, mass);
      wait_for_copies<1>();
      __syncthreads();
      if (warp() < VALUE_WARPS) mix(shared, sums);
      if (!has_next) break;
      __syncthreads();
      fetch_values(first + STRIDE);
    }

    auto place = [&](int head) { return (index * Job::HEADS + first_head + head) * SPLITS + split; };
    if (warp() < VALUE_WARPS) UNROLL for (int j = 0; j < 2; j++) if (const int head = lane() % 4 * 2 + j; head < heads) {
      Several<float, EACH> own;
      UNROLL for (int i = 0; i < EACH; i++) own.at[i] = sums[i / 2][i % 2 * 2 + j];
      *(Several<float, EACH>*)(arguments.partial_sums + place(head) * SIZE + (8 * warp() + lane() / 4) * EACH) = own;
    }
    if (warp() < heads) {
      mass = lanes_sum<32>(mass);
      if (lane() == 0) arguments.masses[place(warp())] = {top, mass};
    }
  }
};
