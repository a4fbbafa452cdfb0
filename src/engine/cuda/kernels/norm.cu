// Adds a branch to the residual stream, and normalises the sum. A block takes one row of WIDTH.

struct Arguments {
  Number* stream;
  const Number* branch;  // May be null.
  Number* output;        // May be the stream. If it is null, there is no norm.
  const float* weight;
  const float* bias;  // May be null.
  float epsilon;
  int is_centred;
};

constexpr int PACKS = ceil_div(WIDTH, THREADS * VECTOR);

struct alignas(VECTOR < 4 ? VECTOR * 4 : 16) Floats {
  float at[VECTOR];
};

KERNEL(add_and_norm) {
  size_t row = size_t(blockIdx.x) * WIDTH;
  auto column = [](int pack) { return (pack * THREADS + int(threadIdx.x)) * VECTOR; };

  float values[PACKS][VECTOR];
  Floats weights[PACKS];
  float sum = 0;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (column(p) >= WIDTH) break;
    Pack stream = load(a.stream + row + column(p));
    Pack branch = a.branch ? load(a.branch + row + column(p)) : Pack{};
    if (a.output) weights[p] = *reinterpret_cast<const Floats*>(a.weight + column(p));
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      values[p][i] = stream[i] + branch[i];
      sum += values[p][i];
    }
    if (a.branch && a.output != a.stream) store(a.stream + row + column(p), values[p]);
  }
  if (!a.output) return;

  float mean = a.is_centred ? block_sum(sum) / WIDTH : 0.0f;
  float squares = 0;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (column(p) >= WIDTH) break;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      values[p][i] -= mean;
      squares += values[p][i] * values[p][i];
    }
  }
  float scale = rsqrtf(block_sum(squares) / WIDTH + a.epsilon);

#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (column(p) >= WIDTH) break;
    Floats bias = a.bias ? *reinterpret_cast<const Floats*>(a.bias + column(p)) : Floats{};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      values[p][i] = values[p][i] * scale * weights[p].at[i] + bias.at[i];
    }
    store(a.output + row + column(p), values[p]);
  }
}
