// Causal attention for prompt chunks on Hopper.
//
// A block takes 128 queries of one head. Four warps gather the context from the pool with TMA, 128
// tokens to a tile. Two warp groups hold 64 queries each in registers, and take turns at the tensor
// cores: while one multiplies, the other works out its softmax.
//
// The sums of a head of 256 take half of a thread's registers. So its queries stay in shared
// memory, and its tiles have 64 tokens.
#include "attention/heads.cuh"
#include "attention/softmax.cuh"
#include "common/hopper.cuh"
#include "common/wgmma.cuh"

namespace {

constexpr int kQueries = 128;
constexpr int kConsumerThreads = 256;
constexpr int kProducerWarps = 4;
constexpr int kThreads = kConsumerThreads + 32 * kProducerWarps;
constexpr int kRowBytes = 2 * kBoxColumns;

static_assert(kQueries == kConsumerThreads / 128 * 64, "a warp group multiplies 64 queries");

// Shared memory holds a matrix as TMA leaves it: in columns of 64 dimensions, whose rows have their
// chunks swizzled. This is where a chunk goes, if a column has `rows` rows.
DEVICE uint4& swizzled(uint8_t* matrix, int rows, int row, int chunk) {
  return reinterpret_cast<uint4*>(matrix +
                                  (chunk / 8 * rows + row) * kRowBytes)[chunk % 8 ^ row % 8];
}

// And this is the `i`th sixteen dimensions of such a matrix, as an operand.
DEVICE uint64_t sixteen_of(uint64_t matrix, int rows, int i) {
  return matrix + (i / 4 * rows * kRowBytes + i % 4 * 32) / 16;
}

struct Pool {
  CUtensorMap keys;
  CUtensorMap values;
};

template <class T, int kSize>
struct Block {
  static_assert(kSize % kBoxColumns == 0, "TMA copies a head in whole boxes");
  static constexpr bool kWide = kSize > 128;
  static constexpr int kKeys = kWide ? 64 : 128;
  static constexpr int kSlots = kWide ? 4 : 6;  // keys and values alternate
  static constexpr int kChunks = kSize / kChunk;
  static constexpr int kColumns = kSize / kBoxColumns;
  static constexpr int kColumnBytes = kKeys * kRowBytes;
  static constexpr int kSlotBytes = kColumns * kColumnBytes;
  static constexpr int kRingBytes = kSlots * kSlotBytes;
  static constexpr int kBytes = kRingBytes + (kWide ? kQueries * kColumns * kRowBytes : 0);
  static_assert(kKeys % (kProducerWarps * kBlockSize) == 0, "a warp gathers whole pages");
  static_assert(kSlots % 2 == 0, "a slot always holds keys, or always values");

  const Attention& a;
  uint8_t* ring;
  uint32_t barriers;
  int first_token;
  int queries;
  int first_position;
  int first_tile;
  int tiles;

  // Turn 2j of the ring holds the keys of tile j, and turn 2j + 1 its values.
  DEVICE Barrier filled(int turn) const { return {barriers + 16 * (turn % kSlots)}; }
  DEVICE Barrier emptied(int turn) const { return {barriers + 16 * (turn % kSlots) + 8}; }
  DEVICE uint8_t* slot(int turn) const { return ring + turn % kSlots * kSlotBytes; }
  DEVICE static int phase(int turn) { return turn / kSlots % 2; }

  // The end of the last page may hold NaN, which a weight of zero would not cancel. So the warp
  // copies that page itself, swizzled as TMA would, with zeros after its first `tokens` tokens.
  DEVICE void copy_part_of_page(uint8_t* to, const T* page, int tokens) const {
#pragma unroll 2
    for (int i = threadIdx.x % 32; i < kBlockSize * kChunks; i += 32) {
      const int row = i / kChunks, chunk = i % kChunks;
      const uint4 data = row < tokens ? __ldcg(reinterpret_cast<const uint4*>(page) + i) : uint4{};
      swizzled(to, kKeys, row, chunk) = data;
    }
    fence_async_proxy();
    __syncwarp();
  }

  // Each warp copies its own pages of every tile. One alone would start the boxes too slowly.
  DEVICE void produce(const Pool& pool) const {
    constexpr int kPages = kKeys / kBlockSize / kProducerWarps, kPageBytes = kBlockSize * kRowBytes;
    const int first_page = kept_uniform(threadIdx.x / 32 % kProducerWarps * kPages);
    const int kv_head = blockIdx.x / (a.heads / a.kv_heads), end = first_position + queries;
    const int32_t* blocks = blocks_of(a, a.rows[first_token]);
    // Lane i finds page i. One past the end is asked for outside the pool, and so arrives as zeros.
    const auto look_up = [&](int tile) {
      const int start =
          (first_tile + tile) * kKeys + (first_page + threadIdx.x % kPages) * kBlockSize;
      return start < end ? blocks[start / kBlockSize] : -1;
    };
    int upcoming = look_up(0), rows[kPages];
#pragma unroll 1
    for (int turn = 0; turn < 2 * tiles; ++turn) {
      if (turn % 2 == 0) {
#pragma unroll
        for (int i = 0; i < kPages; ++i) {
          rows[i] = (__shfl_sync(~0u, upcoming, i) * a.kv_heads + kv_head) * kBlockSize;
        }
        upcoming = look_up(turn / 2 + 1);
      }
      const bool may_be_ragged = turn == 2 * tiles - 1 && end % kBlockSize != 0;
      const int ragged = may_be_ragged ? end % kKeys / kBlockSize - first_page : -1;
      uint8_t* own = slot(turn) + first_page * kPageBytes;
      int pages = kPages;
      emptied(turn).wait(phase(turn) ^ 1);
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        if (i != ragged) continue;
        const T* page = static_cast<const T*>(a.values) + int64_t(rows[i]) * kSize;
        copy_part_of_page(own + i * kPageBytes, page, end % kBlockSize);
        --pages;
      }
      if (elect_one()) {
        filled(turn).arrive_expecting(pages * kColumns * kPageBytes);
#pragma unroll
        for (int box = 0; box < kPages * kColumns; ++box) {
          const int i = box / kColumns, column = box % kColumns;
          if (i == ragged) continue;
          copy_box(shared_address(own) + column * kColumnBytes + i * kPageBytes,
                   turn % 2 ? pool.values : pool.keys, rows[i], column * kBoxColumns, filled(turn));
        }
      }
    }
  }

  // Which of the block's queries is this lane's first. Its second is eight further on.
  DEVICE static int query() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

  DEVICE uint32_t* head_of(int query) const {
    const int64_t head = int64_t(first_token + query) * a.heads + blockIdx.x;
    return static_cast<uint32_t*>(a.out) + head * (kSize / 2);
  }

  DEVICE uint32_t* pairs_of(int query) const { return head_of(query) + threadIdx.x % 4; }

  // The warp group's queries, as an operand for each sixteen dimensions.
  using Queries = std::conditional_t<kWide, uint64_t, uint32_t[4]>[kSize / 16];

  DEVICE void load(uint32_t (&q)[kSize / 16][4]) const {
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      const int mine = query() + i % 2 * 8;
      q[i / 4][i % 4] = mine < queries ? pairs_of(mine)[i / 2 * 4] : 0;
    }
    pin(q);
  }

  DEVICE void load(uint64_t (&q)[kSize / 16]) const {
    uint8_t* all = ring + kRingBytes;
#pragma unroll
    for (int i = 0; i < kQueries * kChunks; i += kConsumerThreads) {
      const int row = (i + threadIdx.x) / kChunks, chunk = threadIdx.x % kChunks;
      swizzled(all, kQueries, row, chunk) =
          row < queries ? reinterpret_cast<const uint4*>(head_of(row))[chunk] : uint4{};
    }
    fence_async_proxy();
    wait_at(3);
    // The shuffle tells the compiler that the warp agrees, so that it uses uniform registers.
    const int first_row = __shfl_sync(~0u, threadIdx.x / 128 * 64, 0);
    const uint64_t own = describe_operand(shared_address(all) + first_row * kRowBytes);
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) q[i] = sixteen_of(own, kQueries, i);
  }

  DEVICE void start_scores(float (&scores)[kKeys / 2], const Queries& q, int tile) const {
    const uint64_t keys = describe_operand(shared_address(slot(2 * tile)));
    pin(scores);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      wgmma<T>(scores, q[i], sixteen_of(keys, kKeys, i), i > 0);
    }
    wgmma_commit();
  }

  DEVICE void start_sums(float (&sums)[kSize / 2], const uint32_t (&weights)[kKeys / 16][4],
                         int tile) const {
    filled(2 * tile + 1).wait(phase(2 * tile + 1));
    const uint64_t values = describe_operand(shared_address(slot(2 * tile + 1)), kColumnBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      wgmma<T, true>(sums, weights[i], values + i * kRowBytes, true);
    }
    wgmma_commit();
  }

  DEVICE void hide_unseen(float (&scores)[kKeys / 2], int tile) const {
    const int first_key = (first_tile + tile) * kKeys;
    const unsigned window = a.window ? a.window : 1u << 31;
    const bool all_seen = first_key + kKeys <= first_position + 1 &&
                          unsigned(first_position + kQueries - first_key) <= window;
    if (all_seen) return;
    const int age = first_position + query() - first_key - threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (unsigned(age + i / 2 % 2 * 8 - i / 4 * 8 - i % 2) >= window) scores[i] = -INFINITY;
    }
  }

  DEVICE void release(int turn) const {
    if (threadIdx.x % 32 == 0) emptied(turn).arrive();
  }

  DEVICE void consume() const {
    Queries q;
    load(q);
    uint32_t weights[kKeys / 16][4];
    float scores[kKeys / 2], sums[kSize / 2] = {};
    Softmax softmax{a.scale * kLog2E};
    const auto weigh = [&](int tile) {
      pin(scores);
      release(2 * tile);
      hide_unseen(scores, tile);
      softmax.weigh(scores);
    };
    const auto make_room_for_weights = [&] {
      pin(sums);
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        weights[i / 4][i % 4] = narrow<T>(scores[2 * i], scores[2 * i + 1]);
      }
      // Far into a context, few tiles have a new best score.
      if (__any_sync(~0u, softmax.decay[0] != 1 || softmax.decay[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kSize / 2; ++i) sums[i] *= softmax.decay[i / 2 % 2];
      }
      pin(weights);
      pin(sums);
    };

    const int group = threadIdx.x / 128, my_turn = 1 + group, their_turn = 2 - group;
    if (group == 1 && tiles > 1) arrive_at(their_turn);
    filled(0).wait(0);
    start_scores(scores, q, 0);
    wgmma_wait<0>();
    weigh(0);
    make_room_for_weights();
    if (tiles > 1) filled(2).wait(0);
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      wait_at(my_turn);
      start_scores(scores, q, tile);
      start_sums(sums, weights, tile - 1);
      if (group == 0 || tile + 1 < tiles) arrive_at(their_turn);
      wgmma_wait<1>();
      weigh(tile);
      pin(scores);
      // Here, this loop also keeps the compiler from moving the next wait ahead of the softmax.
      if (tile + 1 < tiles) filled(2 * tile + 2).wait(phase(2 * tile + 2));
      wgmma_wait<0>();
      release(2 * tile - 1);
      make_room_for_weights();
    }
    start_sums(sums, weights, tiles - 1);
    wgmma_wait<0>();
    pin(sums);

#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const float sunk = fast_exp2(sink_of(a, blockIdx.x) - softmax.best[second]);
      const float factor = 1.f / (sum_lanes<4>(softmax.total[second]) + sunk);
      if (query() + 8 * second >= queries) continue;
      uint32_t* out = pairs_of(query() + 8 * second);
#pragma unroll
      for (int i = 0; i < kSize / 2; i += 4) {
        out[i] = narrow<T>(sums[i + 2 * second] * factor, sums[i + 2 * second + 1] * factor);
      }
    }
  }
};

// The grid is (heads, blocks of queries, chunks). The blocks with the most context start first.
template <class T, int kSize>
__global__ __launch_bounds__(kThreads, 1) void attend_chunks(const __grid_constant__ Attention a,
                                                             const __grid_constant__ Pool pool,
                                                             const int32_t* bounds) {
  extern __shared__ __align__(1024) uint8_t ring[];
  constexpr int kKeys = Block<T, kSize>::kKeys, kSlots = Block<T, kSize>::kSlots;
  __shared__ uint64_t barriers[2 * kSlots];
  Block<T, kSize> block{a, ring, shared_address(barriers)};
  if (threadIdx.x < kSlots) {
    block.filled(threadIdx.x).init(kProducerWarps);
    block.emptied(threadIdx.x).init(kConsumerThreads / 32);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  block.first_token = bounds[blockIdx.z] + (gridDim.y - 1 - blockIdx.y) * kQueries;
  block.queries = min(kQueries, bounds[blockIdx.z + 1] - block.first_token);
  if (block.queries <= 0) return;
  block.first_position = a.positions[block.first_token];
  block.first_tile = a.window ? max(0, block.first_position + 1 - a.window) / kKeys : 0;
  block.tiles = ceil_div(block.first_position + block.queries, kKeys) - block.first_tile;

  if (threadIdx.x < kConsumerThreads) {
    take_registers<232>();
    block.consume();
  } else {
    give_up_registers<40>();
    block.produce(pool);
  }
}

}  // namespace

int nibble_sm90_attend_chunks(const Launch* how, const Attention* a, const int32_t* bounds,
                              int chunks, int longest_chunk, int pool_blocks) {
  Pool pool;
  const int64_t rows = int64_t(pool_blocks) * a->kv_heads * kBlockSize;
  if (auto error = describe_matrix(pool.keys, a->keys, rows, a->head_size, kBlockSize))
    return error;
  if (auto error = describe_matrix(pool.values, a->values, rows, a->head_size, kBlockSize))
    return error;
  return with_dtype(how->dtype, [&](auto type) {
    return with_constant<64, 128, 256>(a->head_size, [&](auto size) {
      using T = decltype(type);
      constexpr int kSize = decltype(size)::value;
      const dim3 blocks(a->heads, ceil_div(longest_chunk, kQueries), chunks);
      return launch(*how, {blocks, kThreads, Block<T, kSize>::kBytes}, attend_chunks<T, kSize>, *a,
                    pool, bounds);
    });
  });
}
