// Normalises and rotates each head of queries and keys in place, and puts the keys and the values in
// the cache. A row has HEADS of queries, then KV_HEADS of keys, then as many of values. The first
// PAIRS values of a head pair with the next PAIRS. A warp takes one head.

struct Arguments {
  Number* heads;
  Number* cache;
  const int* plan;
  const Row* rows;
  const float* norms[2];  // The weights for queries and for keys, or null.
  float epsilon;
  float amplitude;
  int frequencies;  // Where this rope's start, among a row's.
};

constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;

KERNEL(rotate_and_cache) {
  __shared__ float shared[WARPS][HEAD_SIZE];
  float* values = shared[threadIdx.x / WARP];
  int lane = threadIdx.x % WARP;
  int head = min(blockIdx.y * WARPS + threadIdx.x / WARP, ALL_HEADS - 1);
  bool is_spare = blockIdx.y * WARPS + threadIdx.x / WARP >= ALL_HEADS;
  bool is_query = head < HEADS;
  bool is_value = head >= HEADS + KV_HEADS;
  Number* source = a.heads + (size_t(blockIdx.x) * ALL_HEADS + head) * HEAD_SIZE;
  Row row = a.rows[blockIdx.x];

  float squares = 0;
  for (int i = lane; i < HEAD_SIZE; i += WARP) {
    values[i] = widen(source[i]);
    squares += values[i] * values[i];
  }
  if (a.norms[0] && !is_value) {
    float scale = rsqrtf(lane_sum(squares) / HEAD_SIZE + a.epsilon);
    for (int i = lane; i < HEAD_SIZE; i += WARP) values[i] *= scale * a.norms[!is_query][i];
  }
  __syncwarp();

  const float* frequencies = reinterpret_cast<const float*>(a.plan + row.frequencies);
  for (int i = lane; i < PAIRS && !is_value; i += WARP) {
    float sine, cosine;
    sincosf(row.position * frequencies[a.frequencies + i], &sine, &cosine);
    float first = values[i] * a.amplitude;
    float second = values[i + PAIRS] * a.amplitude;
    values[i] = first * cosine - second * sine;
    values[i + PAIRS] = second * cosine + first * sine;
  }
  __syncwarp();

  size_t cached = (size_t(row.slot) * 2 * KV_HEADS + head - HEADS) * HEAD_SIZE;
  for (int i = lane; i < HEAD_SIZE && !is_spare; i += WARP) {
    if (!is_value) source[i] = narrow(values[i]);
    if (!is_query && row.slot >= 0) a.cache[cached + i] = narrow(values[i]);
  }
}
