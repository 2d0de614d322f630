// Attention for runs of consecutive tokens, with mma: a token and its drafts, or a prompt chunk.
//
// A row is one query head of one token. A block takes 64 of the rows that share a KV head, so it
// reads their context once for all of them. The next tile of it waits in registers while the warps,
// with 16 rows each, work on the one in shared memory. Short runs are too few to occupy the card,
// so their contexts are split, and a second kernel merges the records.
//
// Requests that share a prefix form a run too, in a pass over only that prefix (cascade attention).
// decode.cu then starts where the prefix ends, and merges these records with its own.
#include "attention/pool.cuh"
#include "attention/softmax.cuh"

namespace {

constexpr int kThreads = 128;
constexpr int kRows = kThreads / 32 * 16;

DEVICE int start_of(const Runs& runs, int run) {
  return runs.bounds ? runs.bounds[run] : run * runs.longest;
}

struct Pass {
  Runs runs;
  int causal;                     // or else each token sees the whole of its run
  const int32_t* prefix_lengths;  // if the pass is over shared prefixes
  float* records;                 // [token][head][split]
  int most_splits;                // a head that has only one needs no record

  DEVICE int splits(const Attention& a, int run) const {
    const int last = start_of(runs, run + 1) - 1;
    const int keys = prefix_lengths ? prefix_lengths[last] : a.positions[last] + 1;
    return splits_of(runs, a.window ? min(a.window, keys) : keys);
  }
};

// The keys or the values of some positions, on their way from the pool to shared memory.
template <class T, class Stored, int kMaxSize>
struct Tile {
  static constexpr int kHeld = 4;  // chunks, by each thread
  static constexpr int kKeys = kThreads * kHeld * kChunk / kMaxSize;
  static constexpr int kRowSize = kMaxSize + 8;  // padding spreads ldmatrix over all banks
  static_assert(kKeys % 16 == 0, "mma sums over sixteen values at a time");
  using Shared = T[kKeys][kRowSize];

  RawChunk<Stored> held[kHeld];

  DEVICE static int key(int i) { return (i * kThreads + threadIdx.x) * kChunk / kMaxSize; }
  DEVICE static constexpr int page(int i) { return i * kKeys / kHeld / kBlockSize; }
  DEVICE static int dimension() { return threadIdx.x * kChunk % kMaxSize; }

  DEVICE void store(Shared& to) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      RawChunk<T> chunk;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) chunk.at[pair] = pair_of<T, Stored>(held[i], pair);
      chunk.store(reinterpret_cast<uint32_t*>(&to[key(i)][dimension()]));
    }
  }
};

// A warp's rows. A lane has parts of two, the second being eight further on.
template <class T, int kMaxSize, int kKeys>
struct Rows {
  uint32_t queries[kMaxSize / 16][4];
  float sums[kMaxSize / 2] = {};

  template <class Shared>
  DEVICE void score(float (&scores)[kKeys / 2], const Shared& keys) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kMaxSize / 16; i += 2) {
#pragma unroll
      for (int eight = 0; eight < kKeys / 8; ++eight) {
        const T* row = &keys[8 * eight + lane % 8][16 * i + lane / 8 * 8];
        const uint4 b = load_matrices(shared_address(row));
        mma<T>(scores + 4 * eight, queries[i], b.x, b.y);
        mma<T>(scores + 4 * eight, queries[i + 1], b.z, b.w);
      }
    }
  }

  template <class Shared>
  DEVICE void add(const float (&weights)[kKeys / 2], const float (&decay)[2],
                  const Shared& values) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kMaxSize / 2; ++i) sums[i] *= decay[i / 2 % 2];
#pragma unroll
    for (int sixteen = 0; sixteen < kKeys / 16; ++sixteen) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = narrow<T>(weights[8 * sixteen + 2 * i], weights[8 * sixteen + 2 * i + 1]);
      }
#pragma unroll
      for (int i = 0; i < kMaxSize / 16; ++i) {
        const T* row = &values[16 * sixteen + lane % 16][16 * i + lane / 16 * 8];
        const uint4 b = load_matrices_transposed(shared_address(row));
        mma<T>(sums + 8 * i, a, b.x, b.y);
        mma<T>(sums + 8 * i + 4, a, b.z, b.w);
      }
    }
  }
};

// The grid is (KV heads and splits, blocks of rows, runs). Those with the most context start first.
template <class T, class Stored, int kMaxSize>
__global__ __launch_bounds__(kThreads) void attend_runs(const __grid_constant__ Attention a,
                                                        const __grid_constant__ Pass pass) {
  using Part = Tile<T, Stored, kMaxSize>;
  constexpr int kKeys = Part::kKeys;
  __shared__ __align__(16) typename Part::Shared shared_keys, shared_values;
  if (!kCardHas<T>) __trap();

  // The batch's tables are older than the previous kernel.
  const int kv_head = blockIdx.x % a.kv_heads, split = blockIdx.x / a.kv_heads, run = blockIdx.z;
  const int per_token = a.heads / a.kv_heads, first_row = (gridDim.y - 1 - blockIdx.y) * kRows;
  const Runs& runs = pass.runs;
  const int first_token = start_of(runs, run), tokens = start_of(runs, run + 1) - first_token;
  const int end_row = min(tokens * per_token, first_row + kRows);
  if (first_row >= end_row || a.rows[first_token] < 0) {  // store_kv left zeros for padding
    wait_for_previous_kernel();
    return;
  }
  const int shared = pass.prefix_lengths ? pass.prefix_lengths[first_token] : 0;
  const int splits = pass.splits(a, run);
  if (split >= splits) return;

  const int first_position = a.positions[first_token];
  const auto newest_seen_by = [&](int row) {
    if (shared) return shared - 1;
    return first_position + (pass.causal ? min(row / per_token, tokens - 1) : tokens - 1);
  };
  const auto oldest_seen_by = [&](int row) {
    return a.window ? first_position + row / per_token + 1 - a.window : 0;
  };
  const int first_key = max(0, oldest_seen_by(first_row));
  const int end_key = newest_seen_by(end_row - 1) + 1;
  const int first_tile = first_key / kKeys;
  const int tiles = ceil_div(end_key, kKeys) - first_tile;
  const int end_tile = first_tile + tiles * (split + 1) / splits;
  int tile = first_tile + tiles * split / splits;

  Part keys, values;
  const int32_t* blocks = blocks_of(a, a.rows[first_token]);
  const uint64_t policy = gridDim.y == 1 && !shared ? evict_first() : evict_normally();
  int pages[kKeys / kBlockSize];  // looked up a tile ahead
  const auto look_up = [&](int tile) {
#pragma unroll
    for (int i = 0; i < kKeys / kBlockSize; ++i) {
      const int key = tile * kKeys + i * kBlockSize;
      pages[i] = key < end_key ? blocks[key / kBlockSize] : 0;
    }
  };
  const auto fetch = [&](int tile) {
#pragma unroll
    for (int i = 0; i < Part::kHeld; ++i) {
      const int key = tile * kKeys + Part::key(i);
      const bool present =
          tile < end_tile && key >= first_key && key < end_key && Part::dimension() < a.head_size;
      const int64_t at = pool_offset(a, pages[Part::page(i)], kv_head, Part::key(i) % kBlockSize) +
                         Part::dimension();
      keys.held[i] = load_chunk(static_cast<const Stored*>(a.keys) + at, present, policy);
      values.held[i] = load_chunk(static_cast<const Stored*>(a.values) + at, present, policy);
    }
    look_up(tile + 1);
  };
  look_up(tile);
  // So are the keys before a decoding run. Those before a chunk may be another chunk's.
  if ((runs.bounds && !shared) || (tile + 1) * kKeys > first_position) wait_for_previous_kernel();
  fetch(tile);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp_row = first_row + threadIdx.x / 32 * 16, row = warp_row + threadIdx.x % 32 / 4;
  const int column = threadIdx.x % 4 * 2;
  const auto head_of = [&](int row) { return kv_head * per_token + row % per_token; };
  const auto index_of = [&](int row) {
    return (first_token + row / per_token) * a.heads + head_of(row);
  };
  const int64_t indices[] = {kept(index_of(row)), kept(index_of(row + 8))};
  const auto pairs_of = [&](int second) {
    return reinterpret_cast<uint32_t*>(static_cast<T*>(a.out) + indices[second] * a.head_size +
                                       column);
  };
  Rows<T, kMaxSize, kKeys> rows;
#pragma unroll
  for (int i = 0; i < kMaxSize / 4; ++i) {
    const bool exists = row + i % 2 * 8 < end_row && i / 2 * 8 < a.head_size;
    rows.queries[i / 4][i % 4] = exists ? pairs_of(i % 2)[i / 2 * 4] : 0;
  }

  const int newest[] = {newest_seen_by(row), newest_seen_by(row + 8)};
  const int oldest[] = {oldest_seen_by(row), oldest_seen_by(row + 8)};
  Softmax softmax{(a.soft_cap ? a.soft_cap : a.scale) * kLog2E};
  for (; tile < end_tile; ++tile) {
    __syncthreads();
    keys.store(shared_keys), values.store(shared_values);
    __syncthreads();
    fetch(tile + 1);
    if (warp_row >= end_row) continue;
    float scores[kKeys / 2] = {};
    rows.score(scores, shared_keys);
    if (a.soft_cap) {
#pragma unroll
      for (float& score : scores) score = tanhf(score * __fdividef(a.scale, a.soft_cap));
    }
    if (tile * kKeys < oldest[1] || (tile + 1) * kKeys > newest[0]) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int key = tile * kKeys + i / 4 * 8 + column + i % 2;
        if (key < oldest[i / 2 % 2] || key > newest[i / 2 % 2]) scores[i] = -INFINITY;
      }
    }
    softmax.weigh(scores);
    rows.add(scores, softmax.decay, shared_values);
  }

#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int mine = row + 8 * second;
    const float best = softmax.best[second], total = sum_lanes<4>(softmax.total[second]);
    const float* sums = rows.sums + 2 * second;  // a pair of every four
    if (mine >= end_row) continue;
    if (pass.most_splits > 1) {
      const int64_t index = indices[second] * pass.most_splits + split;
      auto record =
          reinterpret_cast<float2*>(pass.records + index * kRecordSize<kMaxSize> + column);
#pragma unroll
      for (int i = 0; i < kMaxSize / 2; i += 4) record[i] = {sums[i], sums[i + 1]};
      if (column == 0) record[kMaxSize / 2] = {best, total};
      continue;
    }
    const float sunk = fast_exp2(sink_of(a, head_of(mine)) - best);
    const float factor = __fdividef(1.f, (total + sunk) * a.transform.value_gain);
#pragma unroll
    for (int i = 0; i < kMaxSize / 2; i += 4) {
      if (2 * i < a.head_size)
        pairs_of(second)[i] = narrow<T>(sums[i] * factor, sums[i + 1] * factor);
    }
  }
}

// The grid is (tokens, heads). A thread merges four dimensions of its share of the splits.
template <class T, int kMaxSize>
__global__ __launch_bounds__(kThreads) void merge_splits(const __grid_constant__ Attention a,
                                                         const __grid_constant__ Pass pass) {
  constexpr int kRecord = kRecordSize<kMaxSize>, kShares = 4 * kThreads / kMaxSize;
  __shared__ __align__(16) float shares[kShares * kRecord];
  const int token = blockIdx.x, head = blockIdx.y, index = token * a.heads + head;
  const int share = 4 * threadIdx.x / kMaxSize, dimension = 4 * threadIdx.x % kMaxSize;
  const bool padding = a.rows[token] < 0;
  const int splits = pass.splits(a, token / pass.runs.longest);
  const float sink = sink_of(a, head);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (padding) return;
  const float* first = pass.records + (index * pass.most_splits + share) * kRecord;
  Merged<kMaxSize>(first, ceil_div(splits - share, kShares), kShares * kRecord, dimension)
      .save(shares + share * kRecord, dimension);
  __syncthreads();
  if (share > 0 || dimension >= a.head_size) return;
  Merged<kMaxSize>(shares, kShares, kRecord, dimension)
      .write(static_cast<T*>(a.out) + index * a.head_size + dimension, sink,
             a.transform.value_gain);
}

cudaError_t run_pass(const Launch& how, const Attention& a, const Pass& pass) {
  return with_attention_types(how, a, [&](auto type, auto stored, auto size) {
    using T = decltype(type);
    constexpr int kMaxSize = decltype(size)::value;
    const Runs& runs = pass.runs;
    const int row_blocks = ceil_div(runs.longest * (a.heads / a.kv_heads), kRows);
    Grid grid{dim3(a.kv_heads * runs.max_splits, row_blocks, runs.count), kThreads};
    if (pass.prefix_lengths || runs.usual_splits == 1) grid.carveout = 40;  // as in decode.cu
    const auto error = launch(how, grid, attend_runs<T, decltype(stored), kMaxSize>, a, pass);
    if (error || pass.prefix_lengths || pass.most_splits == 1) return error;
    const dim3 merging(runs.count * runs.longest, a.heads);
    return launch(how, {merging, kThreads}, merge_splits<T, kMaxSize>, a, pass);
  });
}

}  // namespace

int nibble_attend_runs(const Launch* how, const Attention* a, const Runs* runs, int causal,
                       const Workspace* workspace) {
  if (runs->bounds && runs->max_splits > 1) return cudaErrorInvalidValue;
  return run_pass(*how, *a, {*runs, causal, nullptr, workspace->partials, runs->max_splits});
}

int nibble_attend_prefixes(const Launch* how, const Attention* a, const SharedPrefixes* prefixes,
                           int own_splits, const Workspace* workspace) {
  if (a->window) return cudaErrorInvalidValue;
  const int most_splits = prefixes->runs.max_splits + own_splits;
  return run_pass(*how, *a,
                  {prefixes->runs, false, prefixes->lengths, workspace->partials, most_splits});
}
