// Store every token's keys and values in the pool, and leave its prepared queries in `out`.
#include "attention/heads.cuh"

namespace {

constexpr int kThreads = 256;

// The grid is (tokens, runs of heads).
template <class T, class Stored, int kMaxSize>
__global__ __launch_bounds__(kThreads) void store_kv(const __grid_constant__ Attention a) {
  const int token = blockIdx.x;
  const int head = (blockIdx.y * kThreads + threadIdx.x) * kChunk / kMaxSize;
  const int first = threadIdx.x * kChunk % kMaxSize;
  // The batch's tables are older than the previous kernel.
  const int row = a.rows[token], position = a.positions[token];
  const int block = row >= 0 && head >= a.heads ? blocks_of(a, row)[position / kBlockSize] : 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const bool exists = head < a.heads + 2 * a.kv_heads && first < a.head_size;
  const Floats x = prepare_chunk<T, kMaxSize>(a, token, position, head, exists && row >= 0);
  if (!exists) return;
  if (head < a.heads) {
    x.as<T>().store(static_cast<T*>(a.out) + (int64_t(token) * a.heads + head) * a.head_size +
                    first);
  } else if (row >= 0) {
    const bool is_key = head < a.heads + a.kv_heads;
    const int kv_head = head - a.heads - (is_key ? 0 : a.kv_heads);
    Stored* pool = static_cast<Stored*>(is_key ? a.keys : a.values);
    x.as<Stored>().store(pool + pool_offset(a, block, kv_head, position % kBlockSize) + first);
  }
}

}  // namespace

int nibble_store_kv(const Launch* how, const Attention* a, int tokens) {
  return with_attention_types(*how, *a, [&](auto type, auto stored, auto size) {
    constexpr int kMaxSize = decltype(size)::value;
    const dim3 blocks(tokens, ceil_div(a->heads + 2 * a->kv_heads, kThreads * kChunk / kMaxSize));
    return launch(*how, {blocks, kThreads}, store_kv<decltype(type), decltype(stored), kMaxSize>,
                  *a);
  });
}
