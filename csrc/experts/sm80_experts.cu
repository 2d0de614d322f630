// The GEMM over experts for cards without wgmma. A block takes one job and one tile of channels.
#include "common/launch.cuh"
#include "experts/job.cuh"
#include "gemm/sm80_ring.cuh"

namespace {

// T is the type of the results, and X that of the inputs.
template <class T, class X, class Encoding, int kRows>
__global__
__launch_bounds__(kTileThreads, Sm80Ring<X, Encoding, kRows>::kLeastBlocks) void sm80_experts(
    const __grid_constant__ ExpertGemm gemm, const __grid_constant__ Routes routes) {
  extern __shared__ __align__(16) uint8_t memory[];
  if (!kCardHas<X>) __trap();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Job job = load_job(routes, blockIdx.x / gemm.matrix.channel_tiles);
  if (job.rows == 0) return;

  const int channel_tile = blockIdx.x % gemm.matrix.channel_tiles;
  const uint8_t* tiles = tile_address(gemm.matrix, channel_tile, 0) + job.slot * gemm.slot_bytes;
  Sm80Ring<X, Encoding, kRows> ring(gemm.matrix, tiles, static_cast<const X*>(gemm.x), gemm.inputs,
                                    0, [&](int row) { return source_row(gemm, routes, job, row); });
  const Results<T> results(gemm, job, channel_tile);
  float sums[kRows / 2];
  ring.multiply(sums, memory, gemm.matrix.input_tiles);
  if constexpr (kIsFp8<X>) scales_of<kRows>(gemm, routes, job).apply(sums);
  results.add_bias(sums);
  results.store(gemm, sums);
}

template <class T, class X, class Encoding, int kRows>
cudaError_t launch_jobs(const Launch& how, const ExpertGemm& gemm, const Routes& routes) {
  const int blocks = routes.most_jobs * gemm.matrix.channel_tiles;
  const auto kernel = sm80_experts<T, X, Encoding, kRows>;
  const int shared_bytes = Sm80Ring<X, Encoding, kRows>::bytes(architecture_of(kernel));
  return launch(how, {blocks, kTileThreads, shared_bytes}, kernel, gemm, routes);
}

}  // namespace

int nibble_sm80_experts(const Launch* how, const ExpertGemm* gemm, const Routes* routes) {
  return with_dtype(how->dtype, [&](auto type) {
    return with_any_encoding<false>(gemm->matrix, [&](auto encoding) {
      return with_constant<16, 64>(routes->job_rows, [&](auto rows) {
        using T = decltype(type);
        return launch_jobs<T, T, decltype(encoding), decltype(rows)::value>(*how, *gemm, *routes);
      });
    });
  });
}

int nibble_sm80_fp8_experts(const Launch* how, const ExpertGemm* gemm, const Routes* routes) {
  if (routes->job_rows != 64) return cudaErrorInvalidValue;
  return with_dtype(how->dtype, [&](auto type) {
    return with_fp8_encoding(gemm->matrix, [&](auto encoding) {
      return launch_jobs<decltype(type), e4m3, decltype(encoding), 64>(*how, *gemm, *routes);
    });
  });
}
