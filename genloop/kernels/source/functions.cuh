// The functions that a step program's `Apply` nodes name. Truth values are 0 and 1.

DEVICE float add(float a, float b) { return a + b; }
DEVICE float subtract(float a, float b) { return a - b; }
DEVICE float multiply(float a, float b) { return a * b; }
DEVICE float divide(float a, float b) { return a / b; }
DEVICE float negate(float x) { return -x; }
DEVICE float equal(float a, float b) { return a == b; }
DEVICE float either(float a, float b) { return a != 0 || b != 0; }
DEVICE float choose(float condition, float a, float b) { return condition != 0 ? a : b; }
DEVICE float hyperbolic_tangent(float x) { return tanhf(x); }
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float gelu(float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); }
DEVICE float gelu_tanh(float x) { return x * sigmoid(1.5957691216f * x * fmaf(0.044715f * x, x, 1)); }
DEVICE float cosine(float x) { return cosf(x); }
DEVICE float sine(float x) { return sinf(x); }
DEVICE float cos_of_turns(float x) { return cospif(2 * x); }
DEVICE float sin_of_turns(float x) { return sinpif(2 * x); }
