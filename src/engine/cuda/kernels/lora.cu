// LoRA's two products, for rows with different adapters. A projection has up to three modules, whose
// outputs lie side by side. A block takes one module and one tile of rows.

// What one adapter does to one module: `(y + x · aᵀ · b) * gain + offset`.
struct Change {
  const Number* a;      // Rank by inputs.
  const Number* b;      // Rank by outputs.
  const float* gain;    // Null along with the offset.
  const float* offset;
  size_t rank;
};

// Up to ROWS neighbouring rows with one adapter.
struct Tile {
  const Change* changes;  // By module.
  int first_row;
  int rows;  // Zero if the tile is unused.
};

struct Arguments {
  const Number* x;
  float* reduced;  // Rows by MAX_MODULES by MAX_RANK.
  Number* y;
  const Tile* tiles;
  int inputs;
  int modules[MAX_MODULES];
  int columns[MAX_MODULES + 1];  // Where each module's outputs start, and where all end.
};

__device__ inline float* reduced_row(const Arguments& a, int row) {
  return a.reduced + (size_t(row) * MAX_MODULES + blockIdx.z) * MAX_RANK;
}

// reduced = x · aᵀ. A block takes RANKS ranks at a time, and its threads share out the inputs.
KERNEL(shrink) {
  Tile tile = a.tiles[blockIdx.x];
  if (tile.rows == 0) return;
  Change change = tile.changes[a.modules[blockIdx.z]];
  int rank = change.rank;
  for (int first = blockIdx.y * RANKS; first < rank; first += gridDim.y * RANKS) {
    float sums[ROWS][RANKS] = {};
#pragma unroll 2
    for (int column = threadIdx.x * VECTOR; column < a.inputs; column += THREADS * VECTOR) {
      Pack weights[RANKS], inputs[ROWS];
#pragma unroll
      for (int r = 0; r < RANKS; ++r) {
        weights[r] = load(change.a + size_t(min(first + r, rank - 1)) * a.inputs + column);
      }
#pragma unroll
      for (int t = 0; t < ROWS; ++t) {
        inputs[t] = load(a.x + size_t(tile.first_row + min(t, tile.rows - 1)) * a.inputs + column);
      }
#pragma unroll
      for (int at = 0; at < ROWS * RANKS; ++at) {
        int t = at / RANKS;
        int r = at % RANKS;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) sums[t][r] += inputs[t][i] * weights[r][i];
      }
    }

    __shared__ float warps[WARPS][ROWS * RANKS];
    __syncthreads();
#pragma unroll
    for (int at = 0; at < ROWS * RANKS; ++at) {
      float sum = lane_sum(sums[at / RANKS][at % RANKS]);
      if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP][at] = sum;
    }
    __syncthreads();
    int t = threadIdx.x / RANKS;
    int r = first + threadIdx.x % RANKS;
    if (t < tile.rows && r < rank) {
      float sum = 0;
      for (int warp = 0; warp < WARPS; ++warp) sum += warps[warp][threadIdx.x];
      reduced_row(a, tile.first_row + t)[r] = sum;
    }
  }
}

// y += reduced · b, and then the gain and the offset. A thread takes VECTOR outputs of each row.
KERNEL(expand) {
  Tile tile = a.tiles[blockIdx.x];
  int outputs = a.columns[blockIdx.z + 1] - a.columns[blockIdx.z];
  if (tile.rows == 0 || blockIdx.y * THREADS * VECTOR >= outputs) return;
  Change change = tile.changes[a.modules[blockIdx.z]];
  int rank = change.rank;
  if (rank == 0 && !change.gain) return;

  __shared__ float reduced[MAX_RANK][ROWS];
  for (int at = threadIdx.x; at < rank * ROWS; at += THREADS) {
    int row = tile.first_row + min(at % ROWS, tile.rows - 1);
    reduced[at / ROWS][at % ROWS] = reduced_row(a, row)[at / ROWS];
  }
  __syncthreads();
  int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  if (column >= outputs) return;

  size_t stride = a.columns[MAX_MODULES];
  Number* y = a.y + tile.first_row * stride + a.columns[blockIdx.z] + column;
  Pack bases[ROWS];
#pragma unroll
  for (int t = 0; t < ROWS; ++t) bases[t] = load(y + min(t, tile.rows - 1) * stride);
  float sums[ROWS][VECTOR] = {};
#pragma unroll 8
  for (int r = 0; r < rank; ++r) {
    Pack weights = load(change.b + size_t(r) * outputs + column);
#pragma unroll
    for (int t = 0; t < ROWS; ++t) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) sums[t][i] += reduced[r][t] * weights[i];
    }
  }
#pragma unroll
  for (int t = 0; t < ROWS; ++t) {
    if (t >= tile.rows) break;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sums[t][i] += bases[t][i];
      if (change.gain) sums[t][i] = sums[t][i] * change.gain[column + i] + change.offset[column + i];
    }
    store(y + t * stride, sums[t]);
  }
}
