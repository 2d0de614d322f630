// Activations in E4M3, with a scale for each token. shard/kernels/fp8.py says what they mean.
//
// A token's row is
//
//   | values | zeros, up to a whole tile | a float32 scale | unused, up to a whole tile |
//
// and one block or warp writes it, since the scale depends on every value. Each 16 values come in
// the order in which a warp's lanes hold their weights: 0 1 8 9, 2 3 10 11, 4 5 12 13, 6 7 14 15.
#pragma once

#include "common/block.cuh"
#include "common/launch.cuh"
#include "gemm/tile.cuh"

constexpr int kRun = 8;  // values that a thread takes at a time. Every width is a multiple of it
constexpr float kLargestE4m3 = 448;
constexpr float kSmallestScale = 0x1p-100f;  // of a token of zeros

DEVICE int padded_width(int width) { return ceil_div(width, kTileSize) * kTileSize; }

DEVICE int64_t row_start(int token, int width) {
  return int64_t(token) * (padded_width(width) + kTileSize);
}

DEVICE float token_scale(const uint8_t* tokens, int token, int width) {
  return *reinterpret_cast<const float*>(tokens + row_start(token, width) + padded_width(width));
}

template <class T>
using Run = Vector<T, kRun>;

// A block for each token. All read the same scales or weights, so a long launch gains more from a
// large L1 than from sharing its SMs with the next kernel.
inline Grid token_grid(int tokens, int threads) {
  Grid grid{tokens, threads};
  if (tokens >= 1024) grid.carveout = cudaSharedmemCarveoutMaxL1;
  return grid;
}

// Two neighbouring lanes have 16 values, and swap a half of them. The whole warp must call this.
template <class T>
DEVICE uint2 quantize_run(const Run<T>& run, float factor) {
  uint32_t halves[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto pair = [&](int at) -> uint32_t {
      return to_e4m3(float2{float(run.at[at]) * factor, float(run.at[at + 1]) * factor});
    };
    halves[i] = __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410);
  }
  const bool odd = threadIdx.x % 2;
  const uint32_t other = __shfl_xor_sync(~0u, odd ? halves[0] : halves[1], 1);
  const uint32_t low = odd ? other : halves[0], high = odd ? halves[1] : other;
  return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
}

// Have a block or a warp write a token, whose values are `run_at(start)`. A thread keeps kHeld runs
// in registers, and asks twice for any others. A value that is not finite becomes NaN.
template <class T, int kThreads, int kHeld, class Source>
DEVICE void write_token(uint8_t* tokens, int token, int width, Source run_at) {
  constexpr int kStride = kThreads * kRun;
  const int own = threadIdx.x % kThreads * kRun;
  const auto run_of = [&](int lap) {
    return lap * kStride + own < width ? run_at(lap * kStride + own) : Run<T>{};
  };
  Pair<T> peaks = {};
  const auto look_at = [&](const Run<T>& run) {
#pragma unroll
    for (Pair<T> pair : bit_cast<Vector<Pair<T>, kRun / 2>>(run).at) {
      peaks = __hmax2(peaks, __habs2(pair));
    }
  };
  Run<T> held[kHeld];
#pragma unroll
  for (int lap = 0; lap < kHeld; ++lap) held[lap] = run_of(lap);
#pragma unroll
  for (const Run<T>& run : held) look_at(run);
#pragma unroll 1
  for (int lap = kHeld; lap * kStride < width; ++lap) look_at(run_of(lap));

  const float largest = max_block<kThreads>(fmaxf(float(peaks.x), float(peaks.y)));
  const float scale = fmaxf(largest * (1 / kLargestE4m3), kSmallestScale), factor = 1 / scale;
  uint8_t* row = tokens + row_start(token, width);
  if (own == 0) *reinterpret_cast<float*>(row + padded_width(width)) = scale;
  const auto write = [&](int lap, const Run<T>& run) {
    const uint2 bytes = quantize_run(run, factor);
    const int at = lap * kStride + own;
    if (at < padded_width(width)) *reinterpret_cast<uint2*>(row + at) = bytes;
  };
#pragma unroll
  for (int lap = 0; lap < kHeld; ++lap) {
    if (lap * kStride < width) write(lap, held[lap]);
  }
#pragma unroll 1
  for (int lap = kHeld; lap * kStride < width; ++lap) write(lap, run_of(lap));
}
