// Quantize each token to FP8, as it is or after an RMS norm.
#include "fp8/tokens.cuh"

namespace {

constexpr int kThreads = 256;

// A token has kTeam threads. Experts have so many short rows that each gets only a warp.
template <class T, int kTeam, int kHeld>
__global__ __launch_bounds__(kThreads) void quantize(const T* x, uint8_t* out, int tokens,
                                                     int width) {
  if (!kCardHas<e4m3>) __trap();
  const int token = blockIdx.x * (kThreads / kTeam) + threadIdx.x / kTeam;
  const T* row = x + int64_t(token) * width;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= tokens) return;
  write_token<T, kTeam, kHeld>(out, token, width, [&](int at) { return Run<T>::load(row + at); });
}

// It adds and rounds as rms_norm.cu does, so fusing changes no bit.
template <class T, int kHeld>
__global__ __launch_bounds__(kThreads) void norm_and_quantize(const T* x, const float* weight,
                                                              uint8_t* out, int width, float eps) {
  if (!kCardHas<e4m3>) __trap();
  const T* row = x + int64_t(blockIdx.x) * width;
  wait_for_previous_kernel();
  let_next_kernel_start();
  float squares = 0;
  for (int at = threadIdx.x * kRun; at < width; at += 2 * kThreads * kRun) {
    const int next = at + kThreads * kRun;
    const Run<T> runs[] = {Run<T>::load(row + at),
                           next < width ? Run<T>::load(row + next) : Run<T>{}};
#pragma unroll
    for (const Run<T>& run : runs) {
#pragma unroll
      for (T value : run.at) squares += float(value) * float(value);
    }
  }
  const float factor = rsqrtf(sum_block<kThreads>(squares) / width + eps);
  write_token<T, kThreads, kHeld>(out, blockIdx.x, width, [&](int at) {
    Run<T> run = Run<T>::load(row + at);
    const auto weights = Run<float>::load(weight + at);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = T(float(run.at[i]) * factor * weights.at[i]);
    return run;
  });
}

bool is_narrow(int width) { return width <= 2 * kThreads * kRun; }

}  // namespace

int nibble_fp8_quantize(const Launch* how, const void* x, uint8_t* out, int tokens, int width) {
  return with_dtype(how->dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](int team, auto kernel) {
      const Grid grid = token_grid(ceil_div(tokens, kThreads / team), kThreads);
      return launch(*how, grid, kernel, static_cast<const T*>(x), out, tokens, width);
    };
    if (width <= 8 * 32 * kRun) return run(32, quantize<T, 32, 8>);
    return run(kThreads, is_narrow(width) ? quantize<T, kThreads, 2> : quantize<T, kThreads, 8>);
  });
}

int nibble_fp8_rms_norm(const Launch* how, const void* x, const float* weight, uint8_t* out,
                        int tokens, int width, float eps) {
  return with_dtype(how->dtype, [&](auto type) {
    using T = decltype(type);
    return launch(*how, token_grid(tokens, kThreads),
                  is_narrow(width) ? norm_and_quantize<T, 2> : norm_and_quantize<T, 4>,
                  static_cast<const T*>(x), weight, out, width, eps);
  });
}
