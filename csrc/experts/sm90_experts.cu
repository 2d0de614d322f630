// The GEMM over experts on Hopper: gathered for decode, grouped for prefill.
//
// A piece is one job by one tile of channels, and blocks take the pieces in turn. The ring and its
// consumers are those of the dense GEMM. One warp feeds it weights with TMA. The activations are
// rows from anywhere in x, which TMA cannot gather, so other warps copy them with cp.async.
// When there are too few pieces to occupy the card, each gets a cluster that shares out its inputs.
#include "common/launch.cuh"
#include "experts/job.cuh"
#include "gemm/sm90_cluster.cuh"
#include "gemm/sm90_ring.cuh"

namespace {

constexpr int kMaxStages = kStrips;  // each consumer warp sets up one slot

// T is the type of the results, and X that of the inputs.
template <class T, class X, class Encoding, int kRows>
struct Block {
  using Ring = Sm90Ring<X, Encoding, kRows>;

  // Only a whole warp group can hand over its registers.
  static constexpr int kThreads = kConsumerThreads + (Ring::kUsesWgmma ? 128 : 64);
  static constexpr int kGatherWarps = Ring::kUsesWgmma ? 2 : 1;
  static constexpr int kOccupancy = !Ring::kUsesWgmma ? 3 : kRows <= 64 ? 2 : 1;

  static constexpr bool kMaySplit = kRows == 8;

  const ExpertGemm& gemm;
  const Routes& routes;
  Ring ring;
  int split, rank;  // of the cluster
  int first_input_tile, steps;

  DEVICE Block(const ExpertGemm& gemm, const Routes& routes, uint8_t* memory, uint64_t* barriers)
      : gemm(gemm), routes(routes), ring(gemm.matrix, gemm.stages, memory, barriers) {
    split = kMaySplit ? gemm.split : 1;
    rank = blockIdx.x % split;
    first_input_tile = gemm.matrix.input_tiles * rank / split;
    steps = gemm.matrix.input_tiles * (rank + 1) / split - first_input_tile;
  }

  DEVICE Barrier delivered(int strip) const {
    return {ring.barriers + 16 * kMaxStages + 8 * strip};
  }

  // Have a whole warp call body(job, channel tile) for each piece that is this block's. Each lane
  // reads the job of one piece, so that only one in 32 waits for memory.
  template <class Body>
  DEVICE void for_each_piece(Body body) const {
    const int tiles = gemm.matrix.channel_tiles;
    for (int piece = blockIdx.x / split + threadIdx.x % 32 * gridDim.x;; piece += 32 * gridDim.x) {
      const int index = kept(piece / tiles);
      // The second GEMM starts only after the first has waited, so it need not wait for its jobs.
      if (!gemm.follows_gemm) wait_for_previous_kernel();
      let_next_kernel_start();
      const auto own = bit_cast<Vector<int, 4>>(load_job(routes, index));
#pragma unroll 1
      for (int lane = 0; lane < 32; ++lane) {
        Vector<int, 4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i) words.at[i] = __shfl_sync(~0u, own.at[i], lane);
        const Job job = bit_cast<Job>(words);
        if (job.rows == 0) return;
        body(job, __shfl_sync(~0u, piece % tiles, lane));
      }
    }
  }

  DEVICE void copy_weights() const {
    const uint64_t policy = Ring::kUsesWgmma ? evict_normally() : evict_first();
    RingCursor at;
    for_each_piece([&](const Job& job, int channel_tile) {
      const uint8_t* source =
          tile_address(gemm.matrix, channel_tile, first_input_tile) + job.slot * gemm.slot_bytes;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance(ring.stages)) {
        ring.emptied(at.slot).wait(at.phase ^ 1);
        if (elect_one()) {
          ring.filled(at.slot).arrive_expecting(ring.tile_bytes());
          copy_bulk(ring.tile(at.slot), source, ring.tile_bytes(), ring.filled(at.slot), policy);
        }
        source += ring.tile_bytes();
      }
    });
  }

  // Eight lanes copy a row of each box, and put its chunk c in place c ^ row % 8, as TMA would.
  DEVICE void gather_activations() const {
    constexpr int kRowsAtOnce = 4 * kGatherWarps, kPasses = kRows / kRowsAtOnce;
    const int thread = threadIdx.x - kConsumerThreads - 32, chunk = thread % 8;
    RingCursor at;
    for_each_piece([&](const Job& job, int) {
      int sources[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        sources[pass] = source_row(gemm, routes, job, pass * kRowsAtOnce + thread / 8);
      }
      wait_for_previous_kernel();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance(ring.stages)) {
        const int input = (first_input_tile + step) * kTileSize + chunk * int(16 / sizeof(X));
        ring.emptied(at.slot).wait(at.phase ^ 1);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          asm volatile("" : "+r"(sources[pass]));  // or its addresses are kept too, and spill
          if (sources[pass] < 0) break;
          const int row = pass * kRowsAtOnce + thread / 8;
          const uint32_t to = ring.box(at.slot, 0) + row * Ring::kRowBytes + (chunk ^ row % 8) * 16;
          copy_inputs<X>(to, gemm, sources[pass], input);
          if constexpr (Ring::kBoxes == 2) {
            copy_inputs<X>(to + Ring::kBoxBytes, gemm, sources[pass], input + kBoxColumns);
          }
        }
        ring.filled(at.slot).arrive_after_copies();
      }
    });
    commit_copies();
    wait_for_copies<0>();
  }

  DEVICE void consume() const {
    const auto strip = ring.first_strip();
    const auto mail = Mailbox<kRows>::in_buffer(ring.tile(ring.stages), split);
    RingCursor at;
    for_each_piece([&](const Job& job, int channel_tile) {
      const Results<T> results(gemm, job, channel_tile);
      typename Ring::Sums sums = {};
      if constexpr (kIsFp8<X>) {
        wait_for_previous_kernel();
        const auto scales = scales_of<kRows>(gemm, routes, job);
        ring.accumulate(sums, at, strip, steps);
        scales.apply(sums);
        results.add_bias(sums);
      } else {
        if (rank == 0) results.add_bias(sums);
        wait_for_previous_kernel();
        ring.accumulate(sums, at, strip, steps);
      }
      if (split > 1 && !mail.add_up(sums, rank, split, delivered(threadIdx.x / 32))) return;
      results.store(gemm, sums);
    });
    wait_for_previous_kernel();  // even without a piece: the next kernel relies on it
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads, Block::kOccupancy) void sm90_experts(
    const __grid_constant__ ExpertGemm gemm, const __grid_constant__ Routes routes) {
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ uint64_t barriers[2 * kMaxStages + kStrips];
  const Block block(gemm, routes, memory, barriers);
  const int warp = kept_uniform(threadIdx.x / 32);
  if (warp < kMaxStages && elect_one()) {
    block.ring.filled(warp).init(1 + 32 * Block::kGatherWarps);
    block.ring.emptied(warp).init(kConsumerThreads);
    block.delivered(warp).init(1);
    publish_barriers();
  }
  __syncthreads();
  if (block.split > 1) sync_cluster();

  constexpr bool kAlone = Block::kOccupancy == 1;
  if (warp < kStrips) {
    if constexpr (Block::Ring::kUsesWgmma) take_registers<kAlone ? 216 : 104>();
    block.consume();
  } else {
    if constexpr (Block::Ring::kUsesWgmma) give_up_registers<kAlone ? 72 : 32>();
    if (warp > kStrips && warp <= kStrips + Block::kGatherWarps) block.gather_activations();
    if (warp == kStrips) block.copy_weights();
  }
}

template <class T, class X, class Encoding, int kRows>
cudaError_t launch_jobs(const Launch& how, const ExpertGemm& gemm, const Routes& routes) {
  using ThisBlock = Block<T, X, Encoding, kRows>;
  const int split = gemm.split, pieces = routes.most_jobs * gemm.matrix.channel_tiles;
  if (gemm.stages < 2 || gemm.stages > kMaxStages) return cudaErrorInvalidValue;
  if (split > (ThisBlock::kMaySplit ? gemm.matrix.input_tiles : 1)) return cudaErrorInvalidValue;
  const int blocks = split > 1 ? pieces * split : min(pieces, gemm.most_blocks);
  const int shared_bytes =
      gemm.stages * ThisBlock::Ring::slot_bytes(gemm.matrix) + Mailbox<kRows>::buffer_bytes(split);
  return launch(how, {blocks, ThisBlock::kThreads, shared_bytes, split}, sm90_experts<ThisBlock>,
                gemm, routes);
}

}  // namespace

int nibble_sm90_experts(const Launch* how, const ExpertGemm* gemm, const Routes* routes) {
  return with_dtype(how->dtype, [&](auto type) {
    return with_constant<8, 16, 64, 128>(routes->job_rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value;
      return with_any_encoding<kRows <= 16>(gemm->matrix, [&](auto encoding) {
        using T = decltype(type);
        return launch_jobs<T, T, Sm90Encoding<decltype(encoding), kRows>, kRows>(*how, *gemm,
                                                                                 *routes);
      });
    });
  });
}

int nibble_sm90_fp8_experts(const Launch* how, const ExpertGemm* gemm, const Routes* routes) {
  if (routes->job_rows != 128) return cudaErrorInvalidValue;
  return with_dtype(how->dtype, [&](auto type) {
    return with_fp8_encoding(gemm->matrix, [&](auto encoding) {
      return launch_jobs<decltype(type), e4m3, decltype(encoding), 128>(*how, *gemm, *routes);
    });
  });
}
