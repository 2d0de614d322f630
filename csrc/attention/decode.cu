// Attention for tokens that are being decoded, reading each KV head once for all its query heads.
//
// A block takes one token, one KV head and one split of the context, whose pages its warps share
// out. Their results merge in shared memory, and those of the splits in the workspace. Unless
// store_kv has run, this kernel also stores the token's own key and value. It skips a shared
// prefix, for which runs.cu has left records in the workspace.
#include "attention/pages.cuh"

namespace {

constexpr int kLongSplit = 256;  // pages beyond which a context is split even on a busy card

struct Splitting {
  int stores;
  int usual;  // splits that occupy the card; the grid has room for more, for long contexts
  SharedPrefixes prefixes;
  Workspace workspace;

  DEVICE int shared_keys(int token) const { return prefixes.lengths ? prefixes.lengths[token] : 0; }
};

// With eight warps, the records of the largest heads would not fit in Turing's 64 KiB.
__host__ DEVICE constexpr int warps_for(int architecture, int max_size) {
  return architecture < 80 && max_size > 128 ? 4 : 8;
}

// The grid is (groups of query heads, tokens, splits).
template <class T, class Stored, int kMaxSize>
__global__ __launch_bounds__(256, kMaxSize > 128 ? 1 : 2) void attend_decode(
    const __grid_constant__ Attention a, const __grid_constant__ Splitting splitting) {
  using Sum = RunningSum<T, Stored, kMaxSize>;
  constexpr int kWarps = warps_for(kArchitecture, kMaxSize), kThreads = 32 * kWarps;
  constexpr int kRecord = kRecordSize<kMaxSize>;
  if (!kCardHas<T>) __trap();
  __shared__ __align__(16) T queries[kGroupHeads][kMaxSize + 32];  // padded against bank conflicts
  __shared__ __align__(16) Stored newest[2][kMaxSize];
  __shared__ float sinks[kGroupHeads];
  extern __shared__ __align__(16) float warp_records[];  // [warp][head]

  const int token = blockIdx.y, split = blockIdx.z, warp = kept_uniform(threadIdx.x / 32);
  const int per_kv_head = a.heads / a.kv_heads, groups = ceil_div(per_kv_head, kGroupHeads);
  const int kv_head = blockIdx.x / groups, skipped = blockIdx.x % groups * kGroupHeads;
  const int first_head = kv_head * per_kv_head + skipped;
  const int heads = min(kGroupHeads, per_kv_head - skipped);
  T* out = static_cast<T*>(a.out) + (int64_t(token) * a.heads + first_head) * a.head_size;

  // The batch's tables, and the keys of earlier steps, are older than the previous kernel.
  const int row = a.rows[token], position = a.positions[token];
  const int shared = splitting.shared_keys(token);
  if (row < 0) {
    wait_for_previous_kernel();
    for (int i = threadIdx.x; split == 0 && i < heads * a.head_size; i += kThreads) out[i] = T(0.f);
    return;
  }
  const int oldest = a.window ? max(0, position + 1 - a.window) : shared;
  const int pages = position / kBlockSize - oldest / kBlockSize + 1;
  const int wanted =
      max(min(splitting.usual, ceil_div(pages, kWarps)), ceil_div(pages, kLongSplit));
  const int splits = min(wanted, gridDim.z);
  if (split >= splits) return;
  const int end = oldest / kBlockSize + pages * (split + 1) / splits;
  int page = oldest / kBlockSize + pages * split / splits + warp;

  const int32_t* blocks = blocks_of(a, row);
  const auto offset_of = [&](int page) {
    return pool_offset(a, page < end ? blocks[page] : 0, kv_head, 0);
  };
  const uint64_t policy = evict_first();
  const auto load = [&](auto& into, const void* pool, int64_t offset, int page) {
    const int stored = page < end ? position + !splitting.stores - page * kBlockSize : 0;
    into.load(static_cast<const Stored*>(pool) + offset, a.head_size, stored, policy);
  };
  typename Sum::Keys keys;
  typename Sum::Values values;
  int64_t offset = offset_of(page);
  const int64_t newest_offset =
      offset_of(position / kBlockSize) + position % kBlockSize * a.head_size;
  if (threadIdx.x < heads) sinks[threadIdx.x] = sink_of(a, first_head + threadIdx.x);
  if (!splitting.stores) wait_for_previous_kernel();
  load(keys, a.keys, offset, page);
  load(values, a.values, offset, page);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const bool has_newest = splitting.stores && split == splits - 1;
  for (int slot = threadIdx.x * kChunk / kMaxSize, lap = 0;
       lap < (kGroupHeads + 2) * kMaxSize / kChunk;
       lap += kThreads, slot += kThreads * kChunk / kMaxSize) {
    const int first = threadIdx.x * kChunk % kMaxSize, kind = slot - kGroupHeads;  // key 0, value 1
    const int head = kind < 0 ? first_head + slot : a.heads + kind * a.kv_heads + kv_head;
    const bool needed = kind < 0 ? slot < heads : kind < 2 && has_newest;
    const auto fetched = fetch_chunk<T, kMaxSize>(a, token, head, needed);
    const Floats x = prepare_chunk<kMaxSize>(a, token, position, head, needed, fetched);
    if (kind < 0) {
      Sum::store_query(queries[slot], first, x);
    } else if (needed) {
      x.as<Stored>().store(&newest[kind][first]);
      Stored* pool = static_cast<Stored*>(kind ? a.values : a.keys);
      if (skipped == 0 && first < a.head_size) x.as<Stored>().store(pool + newest_offset + first);
    }
  }
  __syncthreads();

  Sum sum;
  for (; page < end; page += kWarps) {
    offset = offset_of(page + kWarps);
    if (has_newest && page == end - 1) {
      keys.insert(position % kBlockSize, newest[0]);
      values.insert(position % kBlockSize, newest[1]);
    }
    float scores[4];
    Sum::score(scores, queries[threadIdx.x % 32 / 4], keys);
    load(keys, a.keys, offset, page + kWarps);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float score = scores[i] * a.scale;
      if (a.soft_cap) score = a.soft_cap * tanhf(__fdividef(score, a.soft_cap));
      const unsigned age =
          position - page * kBlockSize - Sum::Values::step(i) - Sum::Values::token(0);
      scores[i] = age <= position - oldest ? score * kLog2E : -INFINITY;
    }
    sum.add(scores, values);
    load(values, a.values, offset, page + kWarps);
  }
  sum.save(warp_records + warp * heads * kRecord, kRecord, heads);
  __syncthreads();

  const auto for_each_four = [&](auto body) {
    for (int at = 4 * threadIdx.x; at < heads * kMaxSize; at += 4 * kThreads) {
      if (at % kMaxSize < a.head_size) body(at / kMaxSize, at % kMaxSize);
    }
  };
  const Runs& prefixes = splitting.prefixes.runs;
  const int earlier = splits_of(prefixes, splitting.shared_keys(token));
  const auto split_records = [&](int head) {  // [token][head][split], with the prefix's first
    return splitting.workspace.partials +
           (token * a.heads + first_head + head) * (prefixes.max_splits + gridDim.z) * kRecord;
  };
  for_each_four([&](int head, int dimension) {
    Merged<kMaxSize> merged(warp_records + head * kRecord, kWarps, heads * kRecord, dimension);
    if (earlier + splits == 1) {
      merged.write(out + head * a.head_size + dimension, sinks[head], a.transform.value_gain);
    } else {
      merged.save(split_records(head) + (earlier + split) * kRecord, dimension);
    }
  });
  int32_t* counter = splitting.workspace.counters + token * gridDim.x + blockIdx.x;
  if (earlier + splits == 1 || !arrived_last(counter, splits)) return;
  for_each_four([&](int head, int dimension) {
    Merged<kMaxSize>(split_records(head), earlier + splits, kRecord, dimension)
        .write(out + head * a.head_size + dimension, sinks[head], a.transform.value_gain);
  });
}

}  // namespace

int nibble_attend_decode(const Launch* how, const Attention* a, int tokens, int stores,
                         int usual_splits, int max_splits, const SharedPrefixes* prefixes,
                         const Workspace* workspace) {
  const Splitting splitting{stores, usual_splits, prefixes ? *prefixes : SharedPrefixes{},
                            *workspace};
  return with_attention_types(*how, *a, [&](auto type, auto stored, auto size) {
    constexpr int kMaxSize = decltype(size)::value;
    const int per_kv_head = a->heads / a->kv_heads;
    const dim3 blocks(a->kv_heads * ceil_div(per_kv_head, kGroupHeads), tokens, max_splits);
    const auto kernel = attend_decode<decltype(type), decltype(stored), kMaxSize>;
    const int warps = kMaxSize > 128 ? warps_for(architecture_of(kernel), kMaxSize) : 8;
    const int shared_bytes = warps * min(per_kv_head, kGroupHeads) * kRecordSize<kMaxSize> * 4;
    Grid grid{blocks, 32 * warps, shared_bytes};
    // Loads in flight are held in L1, and a full card needs more of them than the smallest L1
    // takes.
    if (usual_splits == 1) grid.carveout = 30;
    return launch(*how, grid, kernel, *a, splitting);
  });
}
