// Attention for rows of one token, over the paged cache. A block takes one piece of a row's keys for
// GROUP query heads that share them. Within it, each team of LANES threads takes its own keys, and
// keeps a running softmax. A row of several pieces is then put together by `merge`.

struct Arguments {
  const Number* queries;  // Each row goes on with its keys and values.
  const Number* cache;    // Slots by keys-or-values by KV_HEADS by HEAD_SIZE.
  Number* output;
  float* partials;  // Pieces by HEADS by PARTIAL.
  const int* plan;
  const Row* rows;
  const Piece* pieces;
  int window;  // How many positions before its own a row sees.
  float scale;
  float soft_cap;  // Zero for none.
};

constexpr int SHARING = HEADS / KV_HEADS;
constexpr int GROUPS = ceil_div(SHARING, GROUP);
constexpr int TEAMS = THREADS / LANES;
// How many keys a team has on their way from memory at once.
constexpr int KEYS = 4;
// A head's weighted values, its highest score, and the sum of its weights.
constexpr int PARTIAL = HEAD_SIZE + 2;
// Finite, so that a team with no keys subtracts no infinity from another.
constexpr float LOWEST = -1e30f;

KERNEL(attend) {
  int piece_index = blockIdx.x / (KV_HEADS * GROUPS);
  Piece piece = a.pieces[piece_index];
  if (piece.count == 0) return;
  int kv_head = blockIdx.x / GROUPS % KV_HEADS;
  int first_head = kv_head * SHARING + blockIdx.x % GROUPS * GROUP;
  int heads = min(GROUP, (kv_head + 1) * SHARING - first_head);
  int team = threadIdx.x / LANES;
  bool is_spare = threadIdx.x % LANES * VECTOR >= HEAD_SIZE;
  int column = is_spare ? 0 : threadIdx.x % LANES * VECTOR;

  int first_key = max(piece.position - a.window, 0);
  int share = ceil_div(piece.position + 1 - first_key, piece.count);
  int begin = first_key + piece.index * share;
  int end = min(begin + share, piece.position + 1);

  float query[GROUP][VECTOR], mixed[GROUP][VECTOR] = {}, highest[GROUP], total[GROUP] = {};
#pragma unroll
  for (int h = 0; h < GROUP; ++h) {
    size_t head = size_t(piece.row) * (HEADS + 2 * KV_HEADS) + first_head + min(h, heads - 1);
    Pack pack = load(a.queries + head * HEAD_SIZE + column);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) query[h][i] = is_spare ? 0.0f : pack[i] * a.scale;
    highest[h] = LOWEST;
  }

  for (int start = begin; start < end; start += TEAMS * KEYS) {
    Pack keys[KEYS], values[KEYS];
#pragma unroll
    for (int k = 0; k < KEYS; ++k) {
      // Past the end it repeats the last key, since an unwritten slot could hold a NaN.
      unsigned position = min(start + k * TEAMS + team, end - 1);
      size_t block = a.plan[piece.blocks + position / BLOCK_TOKENS];
      size_t slot = block * BLOCK_TOKENS + position % BLOCK_TOKENS;
      const Number* key = a.cache + (slot * 2 * KV_HEADS + kv_head) * HEAD_SIZE + column;
      keys[k] = load(key);
      values[k] = load(key + KV_HEADS * HEAD_SIZE);
    }
#pragma unroll
    for (int h = 0; h < GROUP; ++h) {
      float scores[KEYS];
      float before = highest[h];
#pragma unroll
      for (int k = 0; k < KEYS; ++k) {
        float score = 0;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) score += query[h][i] * keys[k][i];
        score = lane_sum<LANES>(score);
        if (IS_CAPPED) score = a.soft_cap * tanhf(score / a.soft_cap);
        scores[k] = start + k * TEAMS + team < end ? score : MINUS_INFINITY;
        highest[h] = fmaxf(highest[h], scores[k]);
      }
      float fading = __expf(before - highest[h]);
      total[h] *= fading;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) mixed[h][i] *= fading;
#pragma unroll
      for (int k = 0; k < KEYS; ++k) {
        float weight = __expf(scores[k] - highest[h]);
        total[h] += weight;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) mixed[h][i] += weight * values[k][i];
      }
    }
  }

  __shared__ float teams[TEAMS][GROUP][PARTIAL];
#pragma unroll
  for (int h = 0; h < GROUP && !is_spare; ++h) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) teams[team][h][column + i] = mixed[h][i];
    teams[team][h][HEAD_SIZE] = highest[h];
    teams[team][h][HEAD_SIZE + 1] = total[h];
  }
  __syncthreads();

  for (int at = threadIdx.x; at < heads * HEAD_SIZE; at += THREADS) {
    int h = at / HEAD_SIZE;
    int i = at % HEAD_SIZE;
    float most = LOWEST, value = 0, sum = 0;
    for (int t = 0; t < TEAMS; ++t) most = fmaxf(most, teams[t][h][HEAD_SIZE]);
    for (int t = 0; t < TEAMS; ++t) {
      float weight = __expf(teams[t][h][HEAD_SIZE] - most);
      value += weight * teams[t][h][i];
      sum += weight * teams[t][h][HEAD_SIZE + 1];
    }
    if (piece.count == 1) {
      a.output[(size_t(piece.row) * HEADS + first_head + h) * HEAD_SIZE + i] = narrow(value / sum);
    } else {
      float* partial = a.partials + (size_t(piece_index) * HEADS + first_head + h) * PARTIAL;
      partial[i] = value;
      if (i == 0) partial[HEAD_SIZE] = most, partial[HEAD_SIZE + 1] = sum;
    }
  }
}

// A thread takes one value of a row's output.
KERNEL(merge) {
  Row row = a.rows[blockIdx.x];
  int at = blockIdx.y * THREADS + threadIdx.x;
  if (row.pieces < 2 || at >= HEADS * HEAD_SIZE) return;
  const float* partial = a.partials + (size_t(row.first_piece) * HEADS + at / HEAD_SIZE) * PARTIAL;
  float most = LOWEST, value = 0, sum = 0;
#pragma unroll 8
  for (int p = 0; p < row.pieces; ++p, partial += HEADS * PARTIAL) {
    float before = most;
    most = fmaxf(most, partial[HEAD_SIZE]);
    float fading = __expf(before - most);
    float weight = __expf(partial[HEAD_SIZE] - most);
    value = value * fading + weight * partial[at % HEAD_SIZE];
    sum = sum * fading + weight * partial[HEAD_SIZE + 1];
  }
  a.output[size_t(blockIdx.x) * HEADS * HEAD_SIZE + at] = narrow(value / sum);
}
