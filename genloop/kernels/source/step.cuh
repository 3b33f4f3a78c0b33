// What the host and the kernels tell each other. `records.py` has the same layouts.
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
  int found;         // How many candidates there are. No other token's logit is larger.
  int unused;
  int ids[CANDIDATES];  // Best first.
  float logits[CANDIDATES];
};

typedef Hidden HiddenRow[HIDDEN_WIDTH];

// Everything that changes between steps. The kernels' arguments never do, so their graph can be replayed.
struct Step {
  int count;    // Of the tokens.
  int drafted;  // How many tokens the assistant has drafted in this round.
  float* logits;
  Result* results;    // In the host's memory.
  HiddenRow* hidden;  // In the host's memory too.
  Token tokens[MOST_TOKENS];
};

// What stays on the device from one step to the next.
struct alignas(16) Carried {
  HiddenRow hidden[MOST_TOKENS];
  HiddenRow drafters_hidden;
  int drafts[MOST_DRAFTS];
  Result results[MOST_TOKENS];
};

// The host's sampling settings, and the random numbers that it will use next.
struct Guess {
  float temperature;  // 0 is greedy.
  int top_k;
  float top_p, min_p;
  float repetition_penalty;
  int penalised;  // How many of the request's `penalties` count.
  float uniforms[GUESSED_DRAWS];
};

struct Penalty { int id; float amount; };

// A step as the host submits it.
struct Request {
  Step step;
  Guess guesses[MOST_TOKENS];
  struct { int id, position; } guessed[MOST_TOKENS];  // The device writes these.
  HiddenRow hidden;                                   // For the assistant to start from.
  Penalty penalties[MOST_TOKENS][MOST_PENALTIES];
};
