// Picks a token from each row of logits, and scores it. A block takes one row. Weights are added up
// as integers, so the order of the additions cannot change a draw.

struct Adjustment {
  int id;
  float bias;
  int count;  // -1 if the penalties pass over it.
};

// An offset counts words from the start of the plan.
struct Pick {
  int given;     // The token to score, or -1 to choose one.
  int logprobs;  // How many of the likeliest to score, or -1 to score nothing.
  int scores;    // Its row of the scores, or -1 if the logits decide as they are.
  int awaited;   // A pick of the step before whose token counts as generated, or -1.
  int adjustments, adjustment_count;
  int banned, banned_words;
  float repetition_penalty, presence_penalty, frequency_penalty;
  float temperature;  // Zero takes the likeliest.
  int top_k;
  float top_p, min_p;
  unsigned draw;
};

struct Arguments {
  const Number* logits;
  float* scores;
  const int* plan;
  const Pick* picks;
  const int* earlier;  // The results of the step before.
  int* results;        // For each row, pairs of a token and its log-probability.
  int width;
  int earlier_stride;
  int results_stride;
};

using Mass = unsigned long long;

// Tokens further below the best than this, as logarithms, are never drawn.
constexpr float NEGLIGIBLE = 28;
// A token's distance from the best is a whole number below this.
constexpr unsigned FAR = 1u << 30;

struct Candidate {
  float score;
  int id;

  __device__ bool beats(Candidate other) const {
    return score > other.score || (score == other.score && unsigned(id) < unsigned(other.id));
  }
};

__device__ inline Candidate warp_best(Candidate best) {
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    Candidate other = {exchange(best.score, distance), exchange(best.id, distance)};
    if (other.beats(best)) best = other;
  }
  return best;
}

// Visits this thread's part of a row of logits.
template <typename Visit>
__device__ inline void each_logit(const Number* logits, int width, Visit visit) {
#pragma unroll 4
  for (int first = threadIdx.x * VECTOR; first < width; first += THREADS * VECTOR) {
    Pack pack = load(logits + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) visit(first + i, pack[i]);
  }
}

template <typename Visit>
__device__ inline void each_score(const float* scores, int width, Visit visit) {
#pragma unroll 8
  for (int id = threadIdx.x; id < width; id += THREADS) visit(id, scores[id]);
}

// The best of what `each` visits, among those that `after` beats. It passes over NaNs.
template <typename Each>
__device__ inline Candidate block_best(Each each, Candidate after = {-MINUS_INFINITY, 0}) {
  __shared__ Candidate warps[WARPS];
  Candidate best = {MINUS_INFINITY, -1};
  bool is_first = after.score == -MINUS_INFINITY;
  each([&](int id, float score) {
    Candidate candidate = {score, id};
    if (candidate.beats(best) && (is_first || after.beats(candidate))) best = candidate;
  });
  best = warp_best(best);
  __syncthreads();
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = best;
  __syncthreads();
  return warp_best(warps[threadIdx.x % WARPS]);
}

// The sum over the threads before this one, and over all of them.
__device__ inline Mass block_scan(Mass own, Mass& total) {
  __shared__ Mass warps[WARPS];
  Mass before = 0;
  for (int distance = 1; distance < WARP; distance *= 2) {
    Mass other = exchange(own, distance);
    if (threadIdx.x & distance) before += other;
    own += other;
  }
  __syncthreads();
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = own;
  __syncthreads();
  total = 0;
  for (int warp = 0; warp < WARPS; ++warp) {
    if (warp < threadIdx.x / WARP) before += warps[warp];
    total += warps[warp];
  }
  return before;
}

__device__ inline void adjust(const Arguments& a, const Pick& pick, const Number* logits, float* scores) {
  __shared__ bool has_met_awaited;
  has_met_awaited = false;
  each_logit(logits, a.width, [&](int id, float logit) {
    bool is_banned = id / 32 < pick.banned_words && (a.plan[pick.banned + id / 32] >> id % 32 & 1);
    scores[id] = is_banned ? MINUS_INFINITY : logit;
  });
  __syncthreads();
  auto apply = [&](int id, float bias, int count) {
    if (id < 0 || id >= a.width) return;
    float score = scores[id] + bias;
    if (count >= 0) {
      score = score < 0 ? score * pick.repetition_penalty : score / pick.repetition_penalty;
      score -= pick.frequency_penalty * count + pick.presence_penalty * min(count, 1);
    }
    scores[id] = score;
  };
  int awaited = pick.awaited < 0 ? -1 : a.earlier[pick.awaited * a.earlier_stride];
  auto* adjustments = reinterpret_cast<const Adjustment*>(a.plan + pick.adjustments);
  for (int at = threadIdx.x; at < pick.adjustment_count; at += THREADS) {
    Adjustment each = adjustments[at];
    if (each.id == awaited) has_met_awaited = true;
    apply(each.id, each.bias, each.id == awaited ? max(each.count, 0) + 1 : each.count);
  }
  __syncthreads();
  if (threadIdx.x == 0 && !has_met_awaited) apply(awaited, 0, 1);
  __syncthreads();
}

struct Distribution {
  const float* scores;
  int width;
  float best;
  float coldness;
  // The greatest distance that is still drawn from.
  unsigned limit;

  __device__ unsigned distance(float score) const {
    float gap = (best - score) * coldness;
    return gap < NEGLIGIBLE ? min(int(gap * (FAR / NEGLIGIBLE)), int(FAR - 1)) : FAR;
  }

  __device__ Mass weight(float score) const {
    return distance(score) <= limit ? Mass(__expf((score - best) * coldness) * 0x1p40f) : 0;
  }

  // Lowers the limit to where the nearest tokens' mass first reaches what is `wanted` of all of it.
  // The distance is found digit by digit, with a bin for each thread, so nothing is sorted.
  template <typename MassOf, typename Wanted>
  __device__ void keep_nearest(MassOf mass_of, Wanted wanted) {
    __shared__ Mass bins[THREADS];
    __shared__ Mass left;
    __shared__ unsigned found;
    unsigned low = 0;
    for (unsigned range = FAR; range > 1;) {
      int shift = 0;
      while (range >> shift > THREADS) ++shift;
      bins[threadIdx.x] = 0;
      __syncthreads();
      each_score(scores, width, [&](int, float score) {
        unsigned at = distance(score);
        if (at <= limit && at - low < range) atomicAdd(&bins[(at - low) >> shift], mass_of(score));
      });
      __syncthreads();
      Mass needed = range == FAR ? 0 : left;
      Mass total;
      Mass own = bins[threadIdx.x];
      Mass before = block_scan(own, total);
      if (range == FAR) needed = wanted(total);
      if (needed > total) return;
      if (before < needed && needed <= before + own) {
        found = low + (threadIdx.x << shift);
        left = needed - before;
      }
      __syncthreads();
      low = found;
      range = 1u << shift;
    }
    limit = low;
  }

  // Tokens lie in the order of their ids, so that rounding that swaps two ranks changes no draw.
  // Each warp adds up a stretch of them, and the stretch that the draw falls in is divided again.
  __device__ int draw(unsigned random) const {
    __shared__ Mass left;
    __shared__ int found;
    int begin = 0;
    for (int length = width; length > 1;) {
      int stretch = ceil_div(length, WARPS);
      int first = begin + threadIdx.x / WARP * stretch;
      int end = min(min(first + stretch, begin + length), width);
      Mass own = 0;
#pragma unroll 8
      for (int id = first + threadIdx.x % WARP; id < end; id += WARP) own += weight(scores[id]);
      Mass target = length == width ? 0 : left;
      Mass total;
      Mass before = block_scan(own, total);
      if (length == width) target = Mass(random * 0x1p-32 * total);
      for (int distance = 1; distance < WARP; distance *= 2) own += exchange(own, distance);
      if (threadIdx.x % WARP == 0 && before <= target && target < before + own) {
        found = first;
        left = target - before;
      }
      __syncthreads();
      begin = found;
      length = stretch;
    }
    return begin;
  }
};

__device__ inline int choose(const Arguments& a, const Pick& pick, const Number* logits) {
  auto is_finite = [](float score) { return fabsf(score) < -MINUS_INFINITY; };
  if (pick.scores < 0) {
    Candidate best = block_best([&](auto visit) { each_logit(logits, a.width, visit); });
    return is_finite(best.score) ? best.id : -1;
  }
  float* scores = a.scores + size_t(pick.scores) * a.width;
  adjust(a, pick, logits, scores);
  Candidate best = block_best([&](auto visit) { each_score(scores, a.width, visit); });
  if (!is_finite(best.score)) return -1;
  if (pick.temperature == 0) return best.id;

  Distribution tokens = {scores, a.width, best.score, 1 / pick.temperature, FAR - 1};
  if (pick.top_k > 0) {
    tokens.keep_nearest([](float) { return Mass(1); }, [&](Mass) { return Mass(pick.top_k); });
  }
  if (pick.top_p < 1) {
    auto nucleus = [&](Mass total) { return Mass(fmax(ceil(double(pick.top_p) * total), 1.0)); };
    tokens.keep_nearest([&](float score) { return tokens.weight(score); }, nucleus);
  }
  if (pick.min_p > 0) {
    float gap = fminf(-logf(pick.min_p), NEGLIGIBLE);
    tokens.limit = min(int(tokens.limit), int(gap * (FAR / NEGLIGIBLE)));
  }
  return tokens.draw(pick.draw);
}

KERNEL(sample) {
  Pick pick = a.picks[blockIdx.x];
  const Number* logits = a.logits + size_t(blockIdx.x) * a.width;
  int* results = a.results + size_t(blockIdx.x) * a.results_stride;
  int id = pick.given >= 0 ? pick.given : choose(a, pick, logits);
  if (threadIdx.x == 0) results[0] = id;
  if (pick.logprobs < 0) return;

  auto each = [&](auto visit) { each_logit(logits, a.width, visit); };
  Candidate best = block_best(each);
  float sum = 0;
  each([&](int, float logit) { sum += __expf(logit - best.score); });
  float normaliser = best.score + logf(block_sum(sum));
  auto report = [&](int pair, int token) {
    if (threadIdx.x != 0) return;
    float logit = token >= 0 && token < a.width ? widen(logits[token]) : MINUS_INFINITY;
    results[2 * pair] = token;
    results[2 * pair + 1] = __float_as_uint(logit - normaliser);
  };
  report(0, id);
  for (int rank = 1; rank <= pick.logprobs; ++rank) {
    if (rank > 1) best = block_best(each, best);
    report(rank, best.id);
  }
}
