// Top-k: finds a vector's COUNT largest elements, in two launches.
//
// `Shortlist` gives the elements to SEARCHERS warps round-robin, because likely tokens often have
// neighbouring ids. Each warp keeps its KEPT best. `Ranking` then sorts the kept elements that are certain
// to beat every dropped one. There are nearly always at least COUNT. If not, it reports the smaller number.

template <class Job> struct Shortlist {
  struct Shared {};
  static constexpr int OWN = CEILING(Job::WIDTH, 32 * Job::SEARCHERS), BLOCKS = CEILING(Job::SEARCHERS, WARPS);

  static DEVICE void run(Shared&, int block, const Step* step, const float* values, u64* kept) {
    const int token = block / BLOCKS, searcher = block % BLOCKS * WARPS + warp();
    if (token >= step->num_tokens) return;
    wait_for_previous();
    if (searcher >= Job::SEARCHERS) return;
    u64 keys[OWN], last = 0;
    UNROLL for (int i = 0; i < OWN; i++) {
      const int at = (32 * i + lane()) * Job::SEARCHERS + searcher;
      keys[i] = at < Job::WIDTH ? sort_key(values[token * Job::PITCH + at], at) : 0;
    }
    UNROLL for (int rank = 0; rank < Job::KEPT; rank++) {
      u64 best = 0;
      UNROLL for (int i = 0; i < OWN; i++) if ((rank == 0 || keys[i] < last) && keys[i] > best) best = keys[i];
      last = lanes_max<32>(best);
      if (lane() == 0) kept[(token * Job::KEPT + rank) * Job::SEARCHERS + searcher] = last;
    }
  }
};

template <class Job> struct Ranking {
  static constexpr int KEYS = Job::SEARCHERS * Job::KEPT, OWN = CEILING(KEYS, THREADS);
  struct Shared {
    u64 floors[WARPS], survivors[KEYS], sorted[Job::COUNT];
    int count;
  };

  // The whole block calls `report(token, sorted keys, their number)`.
  template <class Report> static DEVICE void run(Shared& shared, int token, const Step* step, const u64* kept, Report report) {
    if (token >= step->num_tokens) return;
    wait_for_previous();
    u64 keys[OWN], floor = 1;
    UNROLL for (int i = 0; i < OWN; i++) {
      const int at = i * THREADS + thread();
      keys[i] = at < KEYS ? kept[token * KEYS + at] : 0;
      if (Job::WIDTH > KEYS && at >= KEYS - Job::SEARCHERS && keys[i] > floor) floor = keys[i];
    }
    floor = lanes_max<32>(floor);
    if (lane() == 0) shared.floors[warp()] = floor;
    if (thread() == 0) shared.count = 0;
    __syncthreads();
    floor = lanes_max<32>(shared.floors[lane() % WARPS]);
    UNROLL for (int i = 0; i < OWN; i++) if (keys[i] >= floor) shared.survivors[atomicAdd(&shared.count, 1)] = keys[i];
    __syncthreads();
    const int count = shared.count;
    for (int own = thread(); own < count; own += THREADS) {
      const u64 key = shared.survivors[own];
      int rank = 0;
      for (int first = 0; first < count && rank < Job::COUNT; first += 16)
        UNROLL for (int i = 0; i < 16; i++) rank += first + i < count && shared.survivors[first + i] > key;
      if (rank < Job::COUNT) shared.sorted[rank] = key;
    }
    __syncthreads();
    report(token, shared.sorted, min(count, Job::COUNT));
  }
};

// The three `report` functions for `Ranking::run`: for a top-k inside the model, for the host's sampler,
// and for the assistant draft model.

DEVICE void report_indices(float* indices, int wanted, const u64* sorted, int found) {
  if (thread() < wanted) indices[thread()] = index_of(sorted[min(thread(), found - 1)]);
}

DEVICE void report_candidates(Result& result, const Token& token, const u64* sorted, int found) {
  if (thread() < found) {
    result.ids[thread()] = index_of(sorted[thread()]);
    result.logits[thread()] = value_of(sorted[thread()]);
  }
  if (thread() == 0) {
    result.id = token.id;
    result.position = token.position;
    result.num_candidates = found;
  }
}

// Records a draft token, and makes it the input of the assistant's next step.
DEVICE void report_draft(Step* step, Carried* carried, int id) {
  if (thread() == 0) {
    step->tokens[0].id = carried->drafts[step->num_drafted] = step->results[step->num_drafted].id = id;
    step->num_drafted++;
  }
}
