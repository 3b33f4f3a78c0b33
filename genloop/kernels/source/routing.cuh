// MoE routing: picks a token's CHOSEN best experts. Every block that needs the result computes it itself.

template <int EXPERTS, int CHOSEN> struct Routing {
  static constexpr int FOURS = CEILING(EXPERTS, 8) * 2, INDEX_MASK = EXPERTS <= 128 ? 127 : 1023;
  Several<u32, 4> keys[FOURS];
  float all[EXPERTS];
  float scores[CHOSEN];  // Of the chosen experts, best first.
  int chosen[CHOSEN];
  float shares[CHOSEN];  // The softmax of `scores`. Valid only after the block's next barrier.

  // An expert's rank is the number of sort keys above its own, which two lanes count together. A key's low
  // bits hold the expert's index, so scores that agree to four or five digits tie, and the lower index wins.
  // `first_score` is all_scores[thread()], which the caller has already loaded.
  DEVICE void choose(float first_score, const float* all_scores) {
    for (int expert = thread(); expert < 4 * FOURS; expert += THREADS) {
      u32 key = 0;
      if (expert < EXPERTS) key = (sort_key(all[expert] = expert < THREADS ? first_score : load_fresh(all_scores + expert), 0) >> 32 | INDEX_MASK) - expert;
      keys[expert / 4].at[expert % 4] = key;
    }
    __syncthreads();
    for (int first = 0; first + 16 * warp() < EXPERTS; first += THREADS / 2) {
      const int expert = min(first + thread() / 2, EXPERTS - 1);
      const u32 own = keys[expert / 4].at[expert % 4];
      int rank = 0;
      UNROLL for (int i = 0; i < FOURS; i += 2) {
        const Several<u32, 4> four = keys[i + thread() % 2];
        UNROLL for (int j = 0; j < 4; j++) rank += four.at[j] > own;
      }
      rank = lanes_sum<2>(rank);
      if (thread() == 2 * (expert - first) && rank < CHOSEN) {
        chosen[rank] = expert;
        scores[rank] = all[expert];
      }
    }
    __syncthreads();
    if (thread() < CHOSEN) {
      float total = 0;
      UNROLL for (int i = 0; i < CHOSEN; i++) total += __expf(scores[i] - scores[0]);
      shares[thread()] = __expf(scores[thread()] - scores[0]) / total;
    }
  }
};
