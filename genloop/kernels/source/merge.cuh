// Combines the partial softmax results of attention's SPLITS blocks (see attention.cuh). Each group of
// MERGE_LANES lanes produces 4 elements of one head, and each of its lanes reads a few of the splits.

template <class Job> struct Merge {
  struct Shared {};
  static constexpr int SIZE = Job::HEAD_SIZE, SPLITS = Job::SPLITS, MERGE_LANES = Job::MERGE_LANES, WIDTH = Job::HEADS * SIZE;
  static constexpr int OWN = CEILING(SPLITS, MERGE_LANES), BLOCKS = CEILING(WIDTH / 4 * MERGE_LANES, THREADS);

  static DEVICE void run(Shared&, int block, const Step* step, const float* partial_sums, const float2* masses, float* outputs) {
    const int token = block / BLOCKS;
    if (token > 0 && token >= step->num_tokens) return;
    const int splits = min(Visible<Job>(step->tokens[token]).tiles(), SPLITS);
    const int wanted = (block % BLOCKS * THREADS + thread()) / MERGE_LANES * 4, at = min(wanted, WIDTH - 4);
    const int first = (token * Job::HEADS + at / SIZE) * SPLITS;
    wait_for_previous();

    float2 own[OWN];
    Several<float, 4> parts[OWN], sums = {};
    UNROLL for (int i = 0; i < OWN; i++) {
      const int split = i * MERGE_LANES + thread() % MERGE_LANES;
      own[i] = split < splits ? masses[first + split] : float2{-1e38f, 0};
      parts[i] = split < splits ? *(const Several<float, 4>*)(partial_sums + (first + split) * SIZE + at % SIZE) : sums;
    }
    float top = -1e38f, mass = 0;
    UNROLL for (int i = 0; i < OWN; i++) top = fmaxf(top, own[i].x);
    top = lanes_max<MERGE_LANES>(top);
    UNROLL for (int i = 0; i < OWN; i++) {
      const float factor = __expf(own[i].x - top);
      mass = fmaf(factor, own[i].y, mass);
      UNROLL for (int j = 0; j < 4; j++) sums.at[j] = fmaf(factor, parts[i].at[j], sums.at[j]);
    }
    const float per = __fdividef(1, lanes_sum<MERGE_LANES>(mass));
    UNROLL for (int j = 0; j < 4; j++) sums.at[j] = lanes_sum<MERGE_LANES>(sums.at[j]) * per;
    if (wanted < WIDTH && thread() % MERGE_LANES == 0) *(Several<float, 4>*)(outputs + token * WIDTH + at) = sums;
  }
};
