// Reductions over a whole block, all of whose threads must call them.
#pragma once

#include "common/numbers.cuh"

template <int kThreads>
DEVICE float sum_block(float value) {
  __shared__ float of_warp[kThreads / 32];
  value = sum_lanes(value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (float part : of_warp) total += part;
  return total;
}

// With 32 threads, it is over each warp.
template <int kThreads>
DEVICE float max_block(float value) {
  __shared__ float of_warp[kThreads / 32];
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  if (kThreads == 32) return value;
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
#pragma unroll
  for (float part : of_warp) value = fmaxf(value, part);
  return value;
}
