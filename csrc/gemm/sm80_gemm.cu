// The quantized GEMM for cards without wgmma, for up to a few hundred tokens.
//
// A block takes one tile of channels and some of the tokens. Its eight warps copy tiles into a ring
// together, and each ends up with the sums of one strip. Blocks that share out the inputs leave
// theirs in the workspace, where the last to finish adds them in a fixed order.
#include "common/ampere.cuh"
#include "common/launch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm80_ring.cuh"

namespace {

// Returns whether this block is the one that now holds the total.
template <int kCount>
DEVICE bool add_across_blocks(float (&sums)[kCount], const Workspace& workspace) {
  constexpr int kFours = kCount / 4;
  constexpr int kBatch = kFours > 2 ? 16 / kFours : 8;  // parts whose loads overlap
  const int piece = blockIdx.y * gridDim.x + blockIdx.x, split = gridDim.z;
  float4* partials = reinterpret_cast<float4*>(workspace.partials) +
                     piece * split * kFours * kTileThreads + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    float* four = sums + 4 * i;
    partials[(blockIdx.z * kFours + i) * kTileThreads] = {four[0], four[1], four[2], four[3]};
    four[0] = four[1] = four[2] = four[3] = 0;
  }
  if (!arrived_last(workspace.counters + piece, split)) return false;
  for (int first = 0; first < split * kFours; first += kBatch * kFours) {
    float4 parts[kBatch * kFours];
#pragma unroll
    for (int i = 0; i < kBatch * kFours; ++i) {
      parts[i] =
          first + i < split * kFours ? __ldcg(partials + (first + i) * kTileThreads) : float4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch * kFours; ++i) {
      float* four = sums + i % kFours * 4;
      four[0] += parts[i].x, four[1] += parts[i].y, four[2] += parts[i].z, four[3] += parts[i].w;
    }
  }
  return true;
}

// The grid is (token blocks, channel tiles, split).
template <class T, class Encoding, int kTokens>
__global__
__launch_bounds__(kTileThreads, Sm80Ring<T, Encoding, kTokens>::kLeastBlocks) void sm80_gemm(
    const T* x, int inputs, const __grid_constant__ Matrix matrix, Output output,
    Workspace workspace) {
  extern __shared__ __align__(16) uint8_t memory[];
  if (!kCardHas<T>) __trap();
  const int first_token = blockIdx.x * kTokens, tokens = min(kTokens, output.tokens - first_token);
  const int first_tile = matrix.input_tiles * blockIdx.z / gridDim.z;
  const int end_tile = matrix.input_tiles * (blockIdx.z + 1) / gridDim.z;
  Sm80Ring<T, Encoding, kTokens> ring(
      matrix, tile_address(matrix, blockIdx.y, 0), x, inputs, first_tile,
      [&](int token) { return token < tokens ? first_token + token : -1; });

  wait_for_previous_kernel();
  let_next_kernel_start();
  float sums[kTokens / 2];
  ring.multiply(sums, memory, end_tile - first_tile);
  if (gridDim.z > 1 && !add_across_blocks(sums, workspace)) return;
  finish<T>(output, sums, first_token + threadIdx.x % 4 * 2,
            blockIdx.y * kTileSize + threadIdx.x / 4 * 2);
}

}  // namespace

int nibble_sm80_gemm(const Launch* how, const void* x, int inputs, const Matrix* matrix,
                     const Output* output, const Tiling* tiling, const Workspace* workspace) {
  return with_dtype(how->dtype, [&](auto type) {
    return with_encoding<true>(*matrix, [&](auto encoding) {
      return with_constant<8, 16, 32, 64>(tiling->tokens, [&](auto tokens) {
        using T = decltype(type);
        using Encoding = decltype(encoding);
        constexpr int kTokens = decltype(tokens)::value;
        const dim3 blocks(ceil_div(output->tokens, kTokens), matrix->channel_tiles, tiling->split);
        const auto kernel = sm80_gemm<T, Encoding, kTokens>;
        const int shared_bytes = Sm80Ring<T, Encoding, kTokens>::bytes(architecture_of(kernel));
        return launch(*how, {blocks, kTileThreads, shared_bytes}, kernel, static_cast<const T*>(x),
                      inputs, *matrix, *output, *workspace);
      });
    });
  });
}
