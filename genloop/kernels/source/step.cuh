// What the host and the kernels tell each other. `structs.py` has the same layouts.
// A model sets GROUPS and TENSORS, which count its cache's, and the type and width of its hidden state.

struct Rows {
  int start;  // The position in row 0.
  int pitch;  // Rows from one head to the next.
};

struct Token {
  int id;        // Or -1 - n, for the assistant's nth draft.
  int position;
  int fresh;     // How many of the step's tokens, up to and including this one, belong to its sequence.
  int unused;
  Rows rows[GROUPS];
  u16* caches[TENSORS];  // Where its sequence's first head lies in each tensor.
};

// What the host reads of one token's step.
struct Result {
  int id, position;  // Of the token that was computed.
  int num_candidates;  // No other token's logit is larger than a candidate's.
  int unused;
  int ids[NUM_CANDIDATES];  // Best first.
  float logits[NUM_CANDIDATES];
};

typedef Hidden HiddenRow[HIDDEN_WIDTH];

// Everything that changes between steps. The kernels' arguments never do, so their graph can be replayed.
struct Step {
  int num_tokens;
  int num_drafted;  // How many tokens the assistant has drafted in this round.
  float* logits;
  Result* results;    // In the host's memory.
  HiddenRow* hidden;  // In the host's memory too.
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

// A step as the host submits it.
struct Request {
  Step step;
  GpuSamplingParams gpu_sampling[MAX_PASS_TOKENS];
  struct { int id, position; } sampled[MAX_PASS_TOKENS];  // The device writes these.
  HiddenRow hidden;                                   // For the assistant to start from.
  Penalty penalties[MAX_PASS_TOKENS][MAX_PENALTIES];
};
