// Store every token's keys and values in the pool, and leave its prepared queries in `out`.
#include "attention/heads.cuh"

namespace {

constexpr int kThreads = 128;
constexpr int kMostLaps = 3;  // heads for a thread, so that a prompt has enough loads in flight
constexpr int kManyTokens = 256;

// A token has `blocks` blocks, each for a run of its heads.
template <class T, class Stored, int kMaxSize, int kLaps>
__global__ __launch_bounds__(kThreads) void store_kv(const __grid_constant__ Attention a,
                                                     int blocks) {
  constexpr int kHeads = kThreads * kChunk / kMaxSize;  // in a lap
  const int token = blockIdx.x / blocks, heads = a.heads + 2 * a.kv_heads;
  const int first_head = blockIdx.x % blocks * kLaps * kHeads + threadIdx.x * kChunk / kMaxSize;
  const int first = threadIdx.x * kChunk % kMaxSize;
  // The batch's tables are older than the previous kernel.
  const int row = a.rows[token], position = a.positions[token];
  const int block = row >= 0 ? blocks_of(a, row)[position / kBlockSize] : 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Vector<T, kChunk> fetched[kLaps];
#pragma unroll
  for (int lap = 0; lap < kLaps; ++lap) {
    const int head = first_head + lap * kHeads;
    fetched[lap] = fetch_chunk<T, kMaxSize>(a, token, head, head < heads && row >= 0);
  }
#pragma unroll
  for (int lap = 0; lap < kLaps; ++lap) {
    const int head = first_head + lap * kHeads;
    const Floats x =
        prepare_chunk<kMaxSize>(a, token, position, head, head < heads && row >= 0, fetched[lap]);
    if (head >= heads || first >= a.head_size) continue;
    if (head < a.heads) {
      const int64_t query = int64_t(token) * a.heads + head;
      x.as<T>().store(static_cast<T*>(a.out) + query * a.head_size + first);
    } else if (row >= 0) {
      const bool is_key = head < a.heads + a.kv_heads;
      const int kv_head = head - a.heads - (is_key ? 0 : a.kv_heads);
      Stored* pool = static_cast<Stored*>(is_key ? a.keys : a.values);
      x.as<Stored>().store(pool + pool_offset(a, block, kv_head, position % kBlockSize) + first);
    }
  }
}

}  // namespace

int nibble_store_kv(const Launch* how, const Attention* a, int tokens) {
  return with_attention_types(*how, *a, [&](auto type, auto stored, auto size) {
    return with_constant<1, kMostLaps>(tokens < kManyTokens ? 1 : kMostLaps, [&](auto laps) {
      constexpr int kMaxSize = decltype(size)::value, kLaps = decltype(laps)::value;
      const int blocks = ceil_div(a->heads + 2 * a->kv_heads, kLaps * kThreads * kChunk / kMaxSize);
      return launch(*how, {tokens * blocks, kThreads},
                    store_kv<decltype(type), decltype(stored), kMaxSize, kLaps>, *a, blocks);
    });
  });
}
