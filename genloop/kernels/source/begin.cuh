// The kernel that runs before each step. Each block copies one token of the host's `Request` to the
// device. If the host did not know the token's id yet, the block fills it in: either with one of the
// assistant's draft tokens, or by sampling from the previous step's candidates (its top-k tokens).
//
// Sampling here imitates the host's sampler, so that a step can start before the host has sampled.
// The host checks this guess against its own choice, and discards a step that began with a wrong one.

struct Draw {
  int ids[NUM_CANDIDATES];
  float logits[NUM_CANDIDATES], weights[NUM_CANDIDATES], deductions[NUM_CANDIDATES];
  int mentions[NUM_CANDIDATES];
  int drawn;

  DEVICE void penalise(const GpuSamplingParams& params, const Penalty* penalties, int found) {
    for (int i = thread(); i < params.num_penalties; i += THREADS) {
      const Penalty penalty = penalties[i];
      for (int j = 0; j < found; j++) if (ids[j] == penalty.id) {
        atomicAdd(&mentions[j], 1);
        atomicAdd(&deductions[j], penalty.amount);
      }
    }
    __syncthreads();
    if (const int own = thread(); own < found && mentions[own]) {
      const float logit = logits[own], factor = params.repetition_penalty;
      logits[own] = (logit > 0 ? logit / factor : logit * factor) - deductions[own];
    }
    __syncthreads();
  }

  // Samples a token, with one thread per candidate. `used` counts the `params.uniforms` consumed so far.
  DEVICE int draw(const Result& result, const GpuSamplingParams& params, const Penalty* penalties, int& used) {
    if (params.temperature == 0 && params.num_penalties == 0) return result.ids[0];
    const int own = thread(), found = result.num_candidates;
    __syncthreads();
    if (own < found) {
      ids[own] = result.ids[own];
      logits[own] = result.logits[own];
      deductions[own] = mentions[own] = 0;
    }
    __syncthreads();
    if (params.num_penalties > 0) penalise(params, penalties, found);
    if (own == 0) drawn = 0;
    __syncthreads();
    if (own < found) {
      int rank = 0;
      float top = logits[own];
      for (int j = 0; j < found; j++) {
        rank += logits[j] > logits[own] || (logits[j] == logits[own] && ids[j] < ids[own]);
        top = fmaxf(top, logits[j]);
      }
      weights[own] = rank < params.top_k && params.temperature > 0 ? expf((logits[own] - top) / params.temperature) : 0;
      if (rank == 0 && top == logits[own]) drawn = own;
    }
    // Top-p by rejection sampling. If a draw is outside the nucleus, draw again among likelier tokens.
    for (float rejected = 0; params.temperature > 0 && used < MAX_GPU_DRAWS; used++) {
      __syncthreads();
      if (own < found && weights[own] > rejected && weights[own] >= params.min_p) {
        float before = 0, total = 0;
        for (int j = 0; j < found; j++) if (weights[j] > rejected && weights[j] >= params.min_p) {
          total += weights[j];
          if (ids[j] < ids[own]) before += weights[j];
        }
        const float point = params.uniforms[used] * total;
        if (before <= point && point < before + weights[own]) drawn = own;
      }
      __syncthreads();
      rejected = weights[drawn];
      float likelier = 0, all = 0;
      for (int j = lane(); j < found; j += 32) {
        all += weights[j];
        if (weights[j] > rejected) likelier += weights[j];
      }
      if (lanes_sum<32>(likelier) < params.top_p * lanes_sum<32>(all) || params.top_p == 1) {
        used++;
        break;
      }
    }
    __syncthreads();
    return ids[drawn];
  }
};

// The arguments: the `Request`, the `Step`, the `Carried` state, the previous step's tokens per sequence
// (or 0 not to sample), and whether the assistant runs next and so needs a hidden state to start from.
KERNEL begin(const Arguments<5> arguments) {
  Request* const request = arguments.pointer<Request>(0);
  Step* const step = arguments.pointer<Step>(1);
  Carried* const carried = arguments.pointer<Carried>(2);
  const int own = blockIdx.x, previous_rows = arguments.words[3];
  Token& token = step->tokens[own];
  __shared__ GpuSamplingParams params;
  __shared__ Draw draw;

  // Reading the host's memory is slow, so all these loads are issued before any is waited for.
  constexpr int HEADER_WORDS = (sizeof(Step) - sizeof(step->tokens)) / 8;
  const int setting = previous_rows && thread() < sizeof(GpuSamplingParams) / 4 ? ((const int*)&request->gpu_sampling[own])[thread()] : 0;
  for (int i = thread() + (own ? HEADER_WORDS : 0); i < HEADER_WORDS + sizeof(Token) / 8; i += THREADS) {
    const int word = i + own * sizeof(Token) / 8;
    ((u64*)step)[word] = ((const u64*)&request->step)[word];
  }
  if (thread() < sizeof(GpuSamplingParams) / 4) ((int*)&params)[thread()] = setting;
  __syncthreads();

  const Hidden* hidden = request->hidden;
  if (previous_rows) {
    // Accept the previous step's draft tokens while they match the sampled ones. The last sample is the input.
    int row = own * previous_rows, used = 0, id;
    while ((id = draw.draw(carried->results[row], params, request->penalties[own], used), (row + 1) % previous_rows) &&
           id == carried->results[row + 1].id) row++;
    if (thread() == 0) {
      request->sampled[own].id = token.id = id;
      request->sampled[own].position = token.position = carried->results[row].position + 1;
    }
    hidden = carried->hidden[row];
  } else if (thread() == 0 && token.id < 0) {
    token.id = carried->drafts[-1 - token.id];
  }
  if (arguments.words[4])
    for (int i = thread(); i < sizeof(HiddenRow) / 8; i += THREADS) ((u64*)carried->drafters_hidden)[i] = ((const u64*)hidden)[i];
}
