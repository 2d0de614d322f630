// The quantized GEMM on Hopper, for any number of tokens.
//
// Two threads feed a ring of slots with TMA, starting on the weights before the previous kernel has
// ended, and eight warps multiply them. When a matrix has too few tiles to occupy the card, the
// blocks of a cluster share out its inputs (split-K).
#include "common/launch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90_cluster.cuh"
#include "gemm/sm90_ring.cuh"

namespace {

constexpr int kMaxStages = 8;
constexpr int kBandTokens = 1024;  // tokens whose activations stay in L2 while weights stream past

struct Problem {
  Matrix matrix;
  Output output;
  int split;
  int stages;
  int partials_offset;  // of the buffer for the cluster's sums; 0 if it reuses the ring
  int token_blocks;
  int first_tile;  // of the channel tiles that this launch computes
  int tile_count;
  const uint8_t* x;  // for the scales of quantized tokens
};

// T is the type of the results, and X that of the inputs.
template <class T, class X, class Encoding, int kTokens>
struct Block {
  using Ring = Sm90Ring<X, Encoding, kTokens>;
  using Sums = typename Ring::Sums;

  // Only a whole warp group can hand over its registers.
  static constexpr int kThreads = kConsumerThreads + (Ring::kUsesWgmma ? 128 : 64);
  static constexpr int kOccupancy = !Ring::kUsesWgmma ? 3 : kTokens <= 64 ? 2 : 1;
  static constexpr bool kFewTokens = kTokens <= 32;
  static_assert(!(kFewTokens && kIsFp8<X>), "tokens are scaled before any term is added");
  static constexpr bool kHasTable = std::is_same_v<Encoding, TabledCodes>;

  const Problem& problem;
  Ring ring;
  int rank;  // in the cluster
  int first_input_tile;
  int steps;

  DEVICE Block(const Problem& problem, uint8_t* memory, uint64_t* barriers)
      : problem(problem), ring(problem.matrix, problem.stages, memory, barriers) {
    rank = blockIdx.x % problem.split;
    first_input_tile = problem.matrix.input_tiles * rank / problem.split;
    steps = problem.matrix.input_tiles * (rank + 1) / problem.split - first_input_tile;
  }

  DEVICE Barrier delivered(int strip) const {
    return {ring.barriers + 16 * kMaxStages + 8 * strip};
  }
  DEVICE Barrier rings_left() const { return delivered(kStrips); }  // by every warp of the cluster

  // Call body(first token, channel tile) for each piece of the output that is this block's.
  template <class Body>
  DEVICE void for_each_piece(Body body) const {
    constexpr int kBand = ceil_div(kBandTokens, kTokens);
    const int pieces = problem.token_blocks * problem.tile_count;
    for (int piece = blockIdx.x / problem.split; piece < pieces; piece += gridDim.x) {
      const int band_start = piece / (kBand * problem.tile_count) * kBand;
      const int in_band = piece - band_start * problem.tile_count;
      const int height = min(kBand, problem.token_blocks - band_start);
      body((band_start + in_band % height) * kTokens, problem.first_tile + in_band / height);
    }
  }

  // Weights never change, so this fills the ring without waiting for the previous kernel.
  DEVICE void copy_weights() const {
    const uint64_t policy = problem.token_blocks == 1 ? evict_first() : evict_normally();
    RingCursor at;
    for_each_piece([&](int, int channel_tile) {
      const uint8_t* source = tile_address(problem.matrix, channel_tile, first_input_tile);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance(problem.stages)) {
        ring.emptied(at.slot).wait(at.phase ^ 1);
        ring.filled(at.slot).arrive_expecting(ring.tile_bytes());
        copy_bulk(ring.tile(at.slot), source, ring.tile_bytes(), ring.filled(at.slot), policy);
        source += ring.tile_bytes();
      }
    });
  }

  DEVICE void copy_activations(const CUtensorMap& x) const {
    prefetch_map(x);
    RingCursor at;
    for_each_piece([&](int token, int) {
      wait_for_previous_kernel();
      let_next_kernel_start();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance(problem.stages)) {
        ring.emptied(at.slot).wait(at.phase ^ 1);
        ring.filled(at.slot).arrive_expecting(Ring::kBoxes * Ring::kBoxBytes);
#pragma unroll
        for (int box = 0; box < Ring::kBoxes; ++box) {
          const int column = ((first_input_tile + step) * Ring::kBoxes + box) * kBoxColumns;
          copy_box(ring.box(at.slot, box), x, token, column, ring.filled(at.slot));
        }
      }
    });
  }

  DEVICE bool add_across_cluster(Sums& sums, Mailbox<kTokens> mail) const {
    if (problem.partials_offset == 0) {
      if (threadIdx.x % 32 < problem.split) rings_left().arrive_in_block(threadIdx.x % 32);
      rings_left().wait(0);
    }
    return mail.add_up(sums, rank, problem.split, delivered(threadIdx.x / 32));
  }

  DEVICE TokenScales<kTokens> scales_from(int first_token) const {
    return {problem.x, (problem.matrix.input_tiles + 1) * kTileSize,
            [&](int token) { return min(first_token + token, problem.output.tokens - 1); }};
  }

  DEVICE void consume() const {
    const auto mail =
        Mailbox<kTokens>::in_buffer(ring.boxes + problem.partials_offset, problem.split);
    const auto strip = ring.first_strip();
    RingCursor at;
    for_each_piece([&](int first_token, int channel_tile) {
      const int token = first_token + threadIdx.x % 4 * 2;
      const int channel = channel_tile * kTileSize + threadIdx.x / 4 * 2;
      wait_for_previous_kernel();
      Sums sums = {};
      // A short kernel fetches these while it is waiting for its first activations anyway.
      if (kFewTokens && rank == mail.owner) add_terms<T>(problem.output, sums, token, channel);
      ring.accumulate(sums, at, strip, steps);
      if (problem.split > 1 && !add_across_cluster(sums, mail)) return;
      if constexpr (kIsFp8<X>) scales_from(first_token).apply(sums);
      if (!kFewTokens) add_terms<T>(problem.output, sums, token, channel);
      store_results<T>(problem.output, sums, token, channel);
    });
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads, Block::kOccupancy) void sm90_gemm(
    const __grid_constant__ CUtensorMap x, const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ uint64_t barriers[2 * kMaxStages + kStrips + 1];
  const Block block(problem, memory, barriers);
  const int warp = kept_uniform(threadIdx.x / 32);
  if (elect_one()) {
    static_assert(kMaxStages == kStrips, "each consumer warp sets up one slot");
    if (warp < kStrips) {
      block.ring.filled(warp).init(2);
      block.ring.emptied(warp).init(kConsumerThreads);
      block.delivered(warp).init(1);
    } else if (warp == kStrips) {
      block.rings_left().init(kStrips * problem.split);
    }
    publish_barriers();
  }
  if constexpr (Block::kHasTable) {
    if (warp < kStrips) TabledCodes::fill_table(problem.matrix);
  }
  __syncthreads();
  // Not split into an arrival here and a wait later: with wgmma between the two, it hangs.
  if (problem.split > 1) sync_cluster();

  constexpr int kConsumerRegisters = Block::kOccupancy == 1 ? 232 : 104;
  constexpr int kProducerRegisters = Block::kOccupancy == 1 ? 40 : 32;
  constexpr int kRegisters = kConsumerThreads * kConsumerRegisters + 128 * kProducerRegisters;
  static_assert(!Block::Ring::kUsesWgmma || kRegisters * Block::kOccupancy <= 1 << 16,
                "the blocks that share an SM must fit in its registers");
  if (warp < kStrips) {
    if constexpr (Block::Ring::kUsesWgmma) take_registers<kConsumerRegisters>();
    block.consume();
  } else {
    if constexpr (Block::Ring::kUsesWgmma) give_up_registers<kProducerRegisters>();
    if (warp == kStrips && elect_one()) block.copy_weights();
    if (warp == kStrips + 1 && elect_one()) block.copy_activations(x);
  }
}

// `inputs` is the width of a row of x, in 16-bit values.
template <class T, class X, class Encoding, int kTokens>
cudaError_t run(const Launch& how, const void* x, int inputs, const Matrix& matrix,
                const Output& output, const Tiling& tiling) {
  using ThisBlock = Block<T, X, Encoding, kTokens>;
  if (tiling.stages < 2 || tiling.stages > kMaxStages || tiling.split > matrix.input_tiles) {
    return cudaErrorInvalidValue;
  }
  CUtensorMap map;
  if (auto error = describe_matrix(map, x, output.tokens, inputs, kTokens)) return error;

  const int slot_bytes = ThisBlock::Ring::slot_bytes(matrix);
  const int table_slots = ThisBlock::kHasTable ? TabledCodes::kTableBytes / slot_bytes : 0;
  const int stages = max(2, tiling.stages - table_slots), ring_bytes = stages * slot_bytes;
  const int partials_bytes = Mailbox<kTokens>::buffer_bytes(tiling.split);
  // A buffer of its own saves the cluster one barrier, which matters only for short kernels.
  const bool own_buffer = tiling.split > 1 && kTokens <= 16;
  const int shared_bytes =
      own_buffer ? ring_bytes + partials_bytes : max(ring_bytes, partials_bytes);

  const int token_blocks = ceil_div(output.tokens, kTokens);
  const int tile_count = tiling.end_tile - tiling.first_tile;
  const int partials_offset = own_buffer ? ring_bytes : 0;
  const Problem problem{matrix,
                        output,
                        tiling.split,
                        stages,
                        partials_offset,
                        token_blocks,
                        tiling.first_tile,
                        tile_count,
                        static_cast<const uint8_t*>(x)};
  const int pieces = token_blocks * tile_count;
  const int blocks = tiling.split > 1 ? pieces * tiling.split : min(pieces, tiling.most_blocks);
  return launch(how, {blocks, ThisBlock::kThreads, shared_bytes, tiling.split},
                sm90_gemm<ThisBlock>, map, problem);
}

}  // namespace

int nibble_sm90_gemm(const Launch* how, const void* x, int inputs, const Matrix* matrix,
                     const Output* output, const Tiling* tiling) {
  return with_dtype(how->dtype, [&](auto type) {
    return with_encoding<true>(*matrix, [&](auto encoding) {
      using Stored = decltype(encoding);
      // With 8-bit weights, 256 tokens would leave room for only two slots.
      constexpr int kMost = Stored::kPlanes == 1 ? 256 : 192;
      return with_constant<8, 16, 32, 64, 128, 192, kMost>(tiling->tokens, [&](auto tokens) {
        constexpr int kTokens = decltype(tokens)::value;
        using Encoding = Sm90Encoding<Stored, kTokens>;
        constexpr bool kTabled = std::is_same_v<Encoding, Codes> && kTokens <= 32;
        using T = decltype(type);
        return run<T, T, std::conditional_t<kTabled, TabledCodes, Encoding>, kTokens>(
            *how, x, inputs, *matrix, *output, *tiling);
      });
    });
  });
}

int nibble_sm90_fp8_gemm(const Launch* how, const uint8_t* x, const Matrix* matrix,
                         const Output* output, const Tiling* tiling) {
  if (matrix->encoding != kFp8 || matrix->groups != 1) return cudaErrorInvalidValue;
  const int inputs = (matrix->input_tiles + 1) * kTileSize / 2;
  return with_dtype(how->dtype, [&](auto type) {
    return with_constant<64, 128, 192>(tiling->tokens, [&](auto tokens) {
      return run<decltype(type), e4m3, Float8<false>, decltype(tokens)::value>(
          *how, x, inputs, *matrix, *output, *tiling);
    });
  });
}
