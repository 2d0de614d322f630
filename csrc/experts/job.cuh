// What both GEMMs over experts do with a job: find its rows, and write its results.
#pragma once

#include "api.h"
#include "gemm/epilogue.cuh"
#include "gemm/fp8_operands.cuh"

// Experts go through the ring even when they are dense: cuBLAS would need their sizes on the host.
template <bool kSpecialized, class Body>
cudaError_t with_any_encoding(const Matrix& matrix, Body body) {
  return matrix.encoding == kDense ? body(Dense{}) : with_encoding<kSpecialized>(matrix, body);
}

// The list ends at the first job without rows.
DEVICE Job load_job(const Routes& routes, int index) {
  if (index >= routes.most_jobs) return {};
  return bit_cast<Job>(__ldcg(reinterpret_cast<const int4*>(routes.jobs) + index));
}

// The row of x behind one of a job's rows, or -1 past its end. Such a row is never copied: whatever
// shared memory holds in its place spoils only sums that are not stored.
DEVICE int source_row(const ExpertGemm& gemm, const Routes& routes, const Job& job, int row) {
  int source = row < job.rows ? job.first_row + row : -1;
  if (gemm.gathers && source >= 0) source = __ldcg(routes.queues + job.first_token + row);
  return source;
}

// Start copying 16 bytes of a row of x to shared memory, or zeros past the end of the row.
template <class T>
DEVICE void copy_inputs(uint32_t to, const ExpertGemm& gemm, int row, int input) {
  const bool present = input < gemm.inputs;
  const T* from = static_cast<const T*>(gemm.x) + int64_t(row) * gemm.inputs;
  copy_async(__cvta_shared_to_generic(to), from + (present ? input : 0), present);
}

// The scales of a job's rows, when x is quantized tokens.
template <int kRows>
DEVICE TokenScales<kRows> scales_of(const ExpertGemm& gemm, const Routes& routes, const Job& job) {
  return {gemm.x, gemm.inputs, [&](int row) { return source_row(gemm, routes, job, row); }};
}

// A lane's part of one tile of a job's results.
template <class T>
struct Results {
  Output output;
  int row;
  int channel;

  DEVICE Results(const ExpertGemm& gemm, const Job& job, int channel_tile)
      : output(gemm.output),
        row(job.first_row + threadIdx.x % 4 * 2),
        channel(channel_tile * kTileSize + threadIdx.x / 4 * 2) {
    output.tokens = job.first_row + job.rows;
    output.addend = nullptr;
    if (output.bias)
      output.bias = static_cast<const T*>(output.bias) + job.expert * output.channels;
  }

  template <int kCount>
  DEVICE void add_bias(float (&sums)[kCount]) const {
    add_terms<T>(output, sums, row, channel);
  }

  template <int kCount>
  DEVICE void store(const ExpertGemm& gemm, float (&sums)[kCount]) const {
    // g * sigmoid(s * g) * (u + 1) is silu(s * g) * (u + 1) / s, so the usual gate can finish it.
    if (const float limit = gemm.clamp_limit, slope = gemm.clamp_slope; slope != 0) {
      for_each_pair(output, sums, row, channel, [&](bool, int64_t, float& gate, float& up) {
        gate = slope * fminf(gate, limit);
        up = __fdividef(fminf(fmaxf(up, -limit), limit) + 1, slope);
      });
    }
    store_results<T>(output, sums, row, channel);
  }
};
