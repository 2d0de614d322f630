// Preparing query, key and value heads, and finding their place in the KV pool.
#pragma once

#include <cuda_fp8.h>

#include "api.h"
#include "common/launch.cuh"

constexpr int kBlockSize = 16;  // tokens in a block of the pool
constexpr int kChunk = 8;       // dimensions of a head that one thread handles
constexpr float kLog2E = 1.4426950409f;

using Floats = Vector<float, kChunk>;

// Where a token's head starts, in the keys or in the values.
DEVICE int64_t pool_offset(const Attention& a, int block, int kv_head, int token_in_block) {
  return ((int64_t(block) * a.kv_heads + kv_head) * kBlockSize + token_in_block) * a.head_size;
}

DEVICE const int32_t* blocks_of(const Attention& a, int row) {
  return a.block_table + int64_t(row) * a.table_width;
}

// The score of a head's sink, to base 2. One that is infinitely low takes no share.
DEVICE float sink_of(const Attention& a, int head) {
  return a.sinks ? a.sinks[head] * kLog2E : -INFINITY;
}

// Rotate dimensions `first` onwards of a head. `partner(d)` is dimension d before the rotation, and
// `partners(d)` is the chunk that starts there.
template <class One, class Many>
DEVICE void rotate(Floats& x, int first, const HeadTransform& how, int position, One partner,
                   Many partners) {
  const int half = how.rotary_size / 2;
  const float* cosines = how.rotary_table + int64_t(position) * how.rotary_size;
  if (!how.interleaved && half % kChunk == 0) {
    const bool upper = first >= half;
    const Floats other = partners(upper ? first - half : first + half);
    const Floats cos = Floats::load(cosines + first - (upper ? half : 0));
    const Floats sin = Floats::load(cosines + first + (upper ? 0 : half));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      x.at[i] = x.at[i] * cos.at[i] + (upper ? other.at[i] : -other.at[i]) * sin.at[i];
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int d = first + i;
    if (d >= how.rotary_size) break;
    const bool upper = how.interleaved ? d % 2 : d >= half;
    const int angle = how.interleaved ? d / 2 : upper ? d - half : d;
    const float other = partner(how.interleaved ? d ^ 1 : upper ? d - half : d + half);
    x.at[i] = x.at[i] * cosines[angle] + (upper ? other : -other) * cosines[half + angle];
  }
}

// One of a token's heads in qkv, counted over queries, keys and values.
template <class T>
DEVICE const T* head_in_qkv(const Attention& a, int token, int head) {
  const int64_t index = int64_t(token) * (a.heads + 2 * a.kv_heads) + head;
  return static_cast<const T*>(a.qkv) + index * a.head_size;
}

// Runs of kMaxSize / kChunk lanes share a head, and each has a chunk of it. Lanes that are not
// `wanted`, or are past the end of the head, get zeros.
template <class T, int kMaxSize>
DEVICE Vector<T, kChunk> fetch_chunk(const Attention& a, int token, int head, bool wanted) {
  const int first = threadIdx.x * kChunk % kMaxSize;
  if (!wanted || first >= a.head_size) return {};
  return Vector<T, kChunk>::load(head_in_qkv<T>(a, token, head) + first);
}

// That chunk after the head's HeadTransform. The whole warp must call this.
template <int kMaxSize, class T>
DEVICE Floats prepare_chunk(const Attention& a, int token, int position, int head, bool wanted,
                            const Vector<T, kChunk>& fetched) {
  const HeadTransform& how = a.transform;
  const int first = threadIdx.x * kChunk % kMaxSize;
  const T* source = head_in_qkv<T>(a, token, head);
  const auto load = [&](int d) { return Vector<T, kChunk>::load(source + d).template as<float>(); };
  wanted &= first < a.head_size;
  Floats x = fetched.template as<float>();

  float factor = 1;
  if (how.query_norm) {
    float squares = 0;
#pragma unroll
    for (float value : x.at) squares += value * value;
    factor = rsqrtf(sum_lanes<kMaxSize / kChunk>(squares) / a.head_size + how.eps);
  }
  const auto times = [&](float gain) {
#pragma unroll
    for (float& value : x.at) value *= gain;
    return x;
  };
  if (!wanted || head >= a.heads + a.kv_heads) return times(how.value_gain);

  const float* norm = head < a.heads ? how.query_norm : how.key_norm;
  const auto normed = [&](Floats values, int d) {
    if (norm) {
      const Floats weights = Floats::load(norm + d);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values.at[i] *= factor * weights.at[i];
    }
    return values;
  };
  x = normed(x, first);
  if (first < how.rotary_size) {
    rotate(
        x, first, how, position,
        [&](int d) { return float(source[d]) * (norm ? factor * norm[d] : 1.f); },
        [&](int d) { return normed(load(d), d); });
  }
  return times(head < a.heads ? 1.f : how.key_gain);
}

// Call body(activation type, pool type, largest head size) for the kernel that suits `a`.
template <class Body>
cudaError_t with_attention_types(const Launch& how, const Attention& a, Body body) {
  const int max_size = a.head_size <= 64 ? 64 : ceil_div(a.head_size, 128) * 128;
  return with_dtype(how.dtype, [&](auto type) {
    return with_constant<64, 128, 256>(max_size, [&](auto size) {
      if (a.kv_dtype == kFloat8E4M3) return body(type, __nv_fp8_e4m3{}, size);
      if (a.kv_dtype == kFloat8E5M2) return body(type, __nv_fp8_e5m2{}, size);
      return a.kv_dtype == how.dtype ? body(type, type, size) : cudaErrorInvalidValue;
    });
  });
}
