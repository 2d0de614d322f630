// The epilogue of a GEMM in FP8: the two scales, bias, addend and gate. It can quantize its result
// for the next GEMM.
#include "fp8/tokens.cuh"
#include "gemm/epilogue.cuh"

namespace {

constexpr int kThreads = 256;
constexpr int kHeld = 8;

// The results of this block's token.
template <class T, Epilogue kEpilogue>
struct Results {
  static constexpr int kInputs = kEpilogue == kPlain ? 1 : 2;  // channels for each result

  const ScaledSums& scaled;
  const Output& output;
  float token_scale;

  DEVICE Run<T> operator()(int at) const {
    const int64_t first = int64_t(blockIdx.x) * output.channels;
    using Sums = Vector<float, kInputs * kRun>;
    const int channel = kInputs * at;
    const auto load = [](const auto* from) {
      return Vector<std::decay_t<decltype(*from)>, kInputs * kRun>::load(from).template as<float>();
    };
    Sums sums = load(static_cast<const bfloat16*>(scaled.sums) + first + channel);
    const Sums scales = load(scaled.channel_scales + channel);
#pragma unroll
    for (int i = 0; i < kInputs * kRun; ++i) {
      sums.at[i] = __fmul_rn(sums.at[i] * token_scale, scales.at[i]);
    }
    const auto add = [&](const Sums& terms) {
#pragma unroll
      for (int i = 0; i < kInputs * kRun; ++i) sums.at[i] += terms.at[i];
    };
    if (output.bias) add(load(static_cast<const T*>(output.bias) + channel));
    if (output.addend) add(load(static_cast<const T*>(output.addend) + first + channel));
    Run<T> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float* sum = sums.at + kInputs * i;
      if constexpr (kEpilogue == kPlain) run.at[i] = T(sum[0]);
      if constexpr (kEpilogue == kSiluGate) run.at[i] = T(silu(sum[0]) * sum[1]);
      if constexpr (kEpilogue == kGeluTanhGate) run.at[i] = T(gelu_tanh(sum[0]) * sum[1]);
    }
    return run;
  }
};

// One block per token.
template <class T, Epilogue kEpilogue, bool kQuantizes>
__global__ __launch_bounds__(kThreads) void finish_scaled(ScaledSums scaled, Output output) {
  if (!kCardHas<e4m3>) __trap();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Results<T, kEpilogue> results{scaled, output,
                                      token_scale(scaled.x, blockIdx.x, scaled.inputs)};
  const int width = output.channels / results.kInputs;
  if constexpr (kQuantizes) {
    write_token<T, kThreads, kHeld>(static_cast<uint8_t*>(output.out), blockIdx.x, width, results);
  } else {
    T* row = static_cast<T*>(output.out) + int64_t(blockIdx.x) * width;
    for (int at = threadIdx.x * kRun; at < width; at += kThreads * kRun)
      results(at).store(row + at);
  }
}

}  // namespace

int nibble_fp8_finish(const Launch* how, const ScaledSums* scaled, const Output* output,
                      int quantizes) {
  return with_dtype(how->dtype, [&](auto type) {
    return with_constant<kPlain, kSiluGate, kGeluTanhGate>(output->epilogue, [&](auto epilogue) {
      using T = decltype(type);
      constexpr auto kEpilogue = Epilogue(decltype(epilogue)::value);
      return launch(
          *how, token_grid(output->tokens, kThreads),
          quantizes ? finish_scaled<T, kEpilogue, true> : finish_scaled<T, kEpilogue, false>,
          *scaled, *output);
    });
  });
}
