// What attention to a part of a context leaves, and how such parts merge (flash-decoding).
#pragma once

#include "api.h"
#include "common/numbers.cuh"

constexpr float kNoScore = -1e30f;  // finite, so that subtracting it from itself is not NaN

// A record is one head's kMaxSize weighted sums, its best score to base 2, and its total weight.
template <int kMaxSize>
constexpr int kRecordSize = kMaxSize + 4;

// How many records a run over so many keys leaves for each head.
DEVICE int splits_of(const Runs& runs, int keys) {
  constexpr int kShortest = 64;
  constexpr int kLong = 4096;  // beyond this, a context is split even on a busy card
  const int usual = min(runs.usual_splits, ceil_div(keys, kShortest));
  return min(max(usual, ceil_div(keys, kLong)), runs.max_splits);
}

// Four dimensions of a head, merged from `count` records.
template <int kMaxSize>
struct Merged {
  Vector<float, 4> sums = {};
  float best = kNoScore;
  float total = 0;

  DEVICE Merged(const float* records, int count, int stride, int dimension) {
    constexpr int kBatch = 8;  // whose loads overlap
    for (int first = 0; first < count; first += kBatch) {
      Vector<float, 4> parts[kBatch];
      Vector<float, 2> statistics[kBatch];
      float highest = best;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* record = records + min(first + i, count - 1) * stride;
        parts[i] = Vector<float, 4>::load(record + dimension);
        statistics[i] = Vector<float, 2>::load(record + kMaxSize);
      }
#pragma unroll
      for (const auto& each : statistics) highest = fmaxf(highest, each.at[0]);
      const float decay = exp2f(best - highest);
      best = highest;
      total *= decay;
#pragma unroll
      for (float& sum : sums.at) sum *= decay;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < count ? exp2f(statistics[i].at[0] - best) : 0;
#pragma unroll
        for (int d = 0; d < 4; ++d) sums.at[d] += parts[i].at[d] * weight;
        total += statistics[i].at[1] * weight;
      }
    }
  }

  DEVICE void save(float* record, int dimension) const {
    sums.store(record + dimension);
    if (dimension == 0) Vector<float, 2>{best, total}.store(record + kMaxSize);
  }

  template <class T>
  DEVICE void write(T* out, float sink, float value_gain) {
    total = (total + exp2f(sink - best)) * value_gain;
#pragma unroll
    for (float& sum : sums.at) sum = __fdividef(sum, total);
    sums.template as<T>().store(out);
  }
};
