// The structs that the host and the kernels exchange. `structs.py` mirrors their layouts, and defines
// the constants. A model's KV cache has TENSORS tensors, in GROUPS groups that each hold the same positions.
// "The assistant" is Gemma's draft model for speculative decoding.

struct Rows {
  int start;  // The sequence position that the cache's row 0 holds.
  int pitch;  // Rows from one head to the next.
};

struct Token {
  int id;        // -1 - n stands for the assistant's nth draft token.
  int position;
  int fresh;     // How many of the step's tokens, up to and including this one, belong to its sequence.
  int unused;
  Rows rows[GROUPS];
  u16* caches[TENSORS];  // The address of its sequence's first head in each KV cache tensor.
};

// One token's output: the likeliest next tokens, called the candidates.
struct Result {
  int id, position;  // Of the input token.
  int num_candidates;  // No other token's logit is larger than a candidate's.
  int unused;
  int ids[NUM_CANDIDATES];  // Best first.
  float logits[NUM_CANDIDATES];
};

typedef Hidden HiddenRow[HIDDEN_WIDTH];

// Everything that changes between steps. Kernel arguments never change, so a CUDA graph can be replayed.
struct Step {
  int num_tokens;
  int num_drafted;  // How many tokens the assistant has drafted in this round.
  float* logits;
  Result* results;    // In pinned host memory.
  HiddenRow* hidden;  // In pinned host memory too.
  Token tokens[MAX_PASS_TOKENS];
};

// What stays on the device from one step to the next.
struct alignas(16) Carried {
  HiddenRow hidden[MAX_PASS_TOKENS];
  HiddenRow drafters_hidden;
  int drafts[MAX_DRAFTS];
  Result results[MAX_PASS_TOKENS];
};

// The host's sampling settings, and the random numbers that it will use next.
struct GpuSamplingParams {
  float temperature;  // 0 is greedy.
  int top_k;
  float top_p, min_p;
  float repetition_penalty;
  int num_penalties;  // How many of the request's `penalties` count.
  float uniforms[MAX_GPU_DRAWS];
};

struct Penalty { int id; float amount; };

// A step as the host submits it, in pinned host memory. See begin.cuh.
struct Request {
  Step step;
  GpuSamplingParams gpu_sampling[MAX_PASS_TOKENS];
  struct { int id, position; } sampled[MAX_PASS_TOKENS];  // The GPU's guesses, for the host to check.
  HiddenRow hidden;                                   // For the assistant to start from.
  Penalty penalties[MAX_PASS_TOKENS][MAX_PENALTIES];
};
