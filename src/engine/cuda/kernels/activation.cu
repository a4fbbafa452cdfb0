// Applies ACTIVATION to a row's first WIDTH values. If IS_GATED, its other WIDTH multiply them.

struct Arguments {
  const Number* input;
  Number* output;
  size_t rows;
};

__device__ inline float identity(float x) { return x; }
__device__ inline float relu(float x) { return x < 0 ? 0.0f : x; }
__device__ inline float sigmoid(float x) { return 1 / (1 + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
__device__ inline float quick_gelu(float x) { return x * sigmoid(1.702f * x); }
__device__ inline float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
// Half of one more than tanh(y) is the sigmoid of 2y.
__device__ inline float gelu_tanh(float x) {
  return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x));
}

KERNEL(activate) {
  size_t pack = size_t(blockIdx.x) * THREADS + threadIdx.x;
  size_t row = pack / (WIDTH / VECTOR);
  if (row >= a.rows) return;
  const Number* input = a.input + pack * VECTOR + (IS_GATED ? row * WIDTH : 0);
  Pack gate = load(input);
  Pack up = IS_GATED ? load(input + WIDTH) : Pack{};
  float values[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) values[i] = ACTIVATION(gate[i]) * (IS_GATED ? up[i] : 1.0f);
  store(a.output + pack * VECTOR, values);
}
