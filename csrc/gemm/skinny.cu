// A few tokens times a dense matrix.
//
// Unlike cuBLAS, this GEMM fetches its first weights while the previous kernel still runs, and has
// an epilogue. A block takes 16 channels and 8 tokens, and its warps share out the inputs. Both
// operands go straight from row-major memory into mma(): the order of the inputs is free, as long
// as the two agree on it.
//
// A small matrix, such as a router's, is mostly latency, and all of it is fetched early. A large
// one is streamed instead: its loads in flight need a large L1, and leave nothing in L2.
#include "common/ampere.cuh"
#include "common/launch.cuh"
#include "gemm/epilogue.cuh"

namespace {

constexpr int kChannels = 16;
constexpr int kTokens = 8;
constexpr int kLoads = 4;  // of 8 inputs, that a lane has in flight for each of its rows
constexpr int kWarpInputs = 4 * 8 * kLoads;
constexpr int kManyBlocks = 64;  // from here on, small blocks that are all resident do better
constexpr int kStreamedBytes = 8 << 20;

struct Row {
  uint4 at[kLoads];

  template <bool kStreams, class T>
  DEVICE void load(const T* row, int first, int end) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int input = first + 32 * i;
      if constexpr (kStreams) {
        at[i] = input < end ? bit_cast<uint4>(load_global<4>(row + input, evict_first())) : uint4{};
      } else {
        at[i] = input < end ? *reinterpret_cast<const uint4*>(row + input) : uint4{};
      }
    }
  }
};

// One warp's sums, in mma() layout, over its share of the inputs.
template <class T, int kWarps, bool kStreams>
DEVICE float4 multiply_share(const T* x, int tokens, const T* weight, int rows, int inputs) {
  constexpr int kLapInputs = kWarps * kWarpInputs;
  const int start = threadIdx.x / 32 * kWarpInputs, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first = start + 8 * t, token = blockIdx.y * kTokens + g;
  const int channel = blockIdx.x * kChannels + 2 * g;
  const T* even_row = weight + int64_t(min(channel, rows - 1)) * inputs;
  const T* odd_row = weight + int64_t(min(channel + 1, rows - 1)) * inputs;
  Row even, odd, values;
  const auto load_weights = [&](int from) {
    even.load<kStreams>(even_row, from, inputs), odd.load<kStreams>(odd_row, from, inputs);
  };
  load_weights(first);
#pragma unroll 1
  for (int at = kLapInputs + start + 32 * t; !kStreams && at < inputs; at += kLapInputs) {
    prefetch(even_row + at), prefetch(odd_row + at);
  }
  wait_for_previous_kernel();

  float sums[4] = {};
#pragma unroll 1
  for (int lap = 0; lap < inputs; lap += kLapInputs) {
    if (lap > 0) load_weights(lap + first);
    values.load<false>(x + int64_t(token) * inputs, lap + first, token < tokens ? inputs : 0);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 e = even.at[i], o = odd.at[i], b = values.at[i];
      mma<T>(sums, {e.x, o.x, e.y, o.y}, b.x, b.y);
      mma<T>(sums, {e.z, o.z, e.w, o.w}, b.z, b.w);
    }
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

// One more warp fetches the bias and the addend meanwhile, and then adds up the others' sums.
template <class T, int kWarps, bool kStreams>
__global__ __launch_bounds__(32 * kWarps + 32,
                             kWarps == 8 ? 3 : 1) void skinny_gemm(const T* x, const T* weight,
                                                                   int rows, int inputs,
                                                                   Output output) {
  __shared__ float4 partials[kWarps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int token = blockIdx.y * kTokens + lane % 4 * 2;
  const int channel = blockIdx.x * kChannels + lane / 4 * 2;
  float sums[4] = {};
  if (warp < kWarps) {
    partials[warp][lane] =
        multiply_share<T, kWarps, kStreams>(x, output.tokens, weight, rows, inputs);
  } else {
    wait_for_previous_kernel();
    let_next_kernel_start();
    add_terms<T>(output, sums, token, channel);
  }
  __syncthreads();
  if (warp < kWarps) return;
#pragma unroll
  for (const auto& of_warp : partials) {
    const float4 part = of_warp[lane];
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  store_results<T>(output, sums, token, channel);
}

}  // namespace

int nibble_skinny_gemm(const Launch* how, const void* x, const void* weight, int rows, int inputs,
                       const Output* output) {
  const dim3 blocks(ceil_div(rows, kChannels), ceil_div(output->tokens, kTokens));
  return with_dtype(how->dtype, [&](auto type) {
    return with_constant<8, 16>(blocks.x < kManyBlocks ? 16 : 8, [&](auto warps) {
      using T = decltype(type);
      constexpr int kWarps = decltype(warps)::value;
      const bool streams = int64_t(rows) * inputs * sizeof(T) > kStreamedBytes;
      Grid grid{blocks, 32 * kWarps + 32};
      if (streams) grid.carveout = 10;
      return launch(*how, grid,
                    streams ? skinny_gemm<T, kWarps, true> : skinny_gemm<T, kWarps, false>,
                    static_cast<const T*>(x), static_cast<const T*>(weight), rows, inputs, *output);
    });
  });
}
