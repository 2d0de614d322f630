// Decoding weights into operands for the FP8 tensor cores.
//
// These sum in fewer bits than float32 has, so each tile starts afresh, and its sums are added to
// the others in float32. That applies the tile's scale too. So only encodings with one scale for a
// tile are taken, and 4-bit integers and FP8 weights stay exactly as they are.
//
// An operand is two fragments. A register has a lane's inputs 2t, 2t + 1, 2t + 8 and 2t + 9 of one
// channel, and fp8/tokens.cuh puts the activations in that order too.
#pragma once

#include "gemm/encodings.cuh"

// decode() gives a fragment's two registers: those of the even channel and of the odd one.
template <class Encoding>
struct Fp8Decoder : Decoder<half, Encoding> {
  static_assert(Encoding::kOneScale, "the sums can take only one scale for a tile");

  DEVICE void decode(uint32_t* a, const Words<1>& words, int fragment) const {
    uint32_t pairs[4];
    Decoder<half, Encoding>::template decode<false>(pairs, words, fragment);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint16_t low = to_e4m3(bit_cast<half2>(pairs[odd]));
      const uint16_t high = to_e4m3(bit_cast<half2>(pairs[2 + odd]));
      asm("mov.b32 %0, {%1, %2};" : "=r"(a[odd]) : "h"(low), "h"(high));
    }
  }
};

// A byte below 16, read as an E4M3, is itself times 2^-9. So an operand is a value's distance from
// its zero point, with a sign that is the opposite of the weight's.
template <>
struct Fp8Decoder<Integers<1, false>> {
  const Matrix& matrix;
  Scales<half> scales;
  uint32_t zeros[2];  // in each byte

  DEVICE void start(const Strip<Integers<1, false>>& strip, int fragment) {
    if (fragment > 0) return;
    const uint2 words = strip.group(0, 1);
    zeros[0] = pick_bytes(words.x, 0, 0), zeros[1] = pick_bytes(words.y, 0, 0);
    scales.exact = {__uint_as_float(words.x & ~0xffu) * -0x1p9f,
                    __uint_as_float(words.y & ~0xffu) * -0x1p9f};
  }

  DEVICE void decode(uint32_t* a, const Words<1>& words, int fragment) const {
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t word = pick_bytes(words.of(fragment, 0), 0, 0x3120);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t values = word >> 4 * odd & 0x0f0f0f0f;
      a[odd] = blend(kSigns, values + (kSigns - zeros[odd]), distances(values, zeros[odd]));
    }
  }
};

template <>
struct Fp8Decoder<Float8<false>> {
  const Matrix& matrix;
  Scales<half> scales;

  DEVICE void start(const Strip<Float8<false>>& strip, int fragment) {
    if (fragment == 0) scales.exact = bit_cast<float2>(strip.group(0, 1));
  }

  DEVICE void decode(uint32_t* a, const Words<2>& words, int fragment) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) a[odd] = pick_bytes(words.of(fragment, odd), 0, 0x3120);
  }
};

// The two operands in half of a strip.
template <class Encoding>
DEVICE void decode_half_in_fp8(uint32_t (&a)[2][4], Fp8Decoder<Encoding>& decoder,
                               const Strip<Encoding>& strip, int half) {
  const auto words = strip.load_half(half);
#pragma unroll
  for (int fragment = 0; fragment < 4; ++fragment) {
    decoder.start(strip, 4 * half + fragment);
    decoder.decode(a[fragment / 2] + fragment % 2 * 2, words, fragment);
  }
}

// The scales of a block's quantized tokens. A lane holds one in every 32.
template <int kTokens>
struct TokenScales {
  float own[kTokens / 32];

  // `row_of(token)` is its row of x, or negative if there is no such token.
  template <class Rows>
  DEVICE TokenScales(const void* x, int row_bytes, Rows row_of) {
#pragma unroll
    for (int i = 0; i < kTokens / 32; ++i) {
      const int64_t row = row_of(32 * i + threadIdx.x % 32);
      const auto* scale = static_cast<const e4m3*>(x) + (row + 1) * row_bytes - kTileSize;
      own[i] = row < 0 ? 0 : __ldcg(reinterpret_cast<const float*>(scale));
    }
  }

  DEVICE void apply(float (&sums)[kTokens / 2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      const float scale = __shfl_sync(~0u, own[token / 32], token % 32 + threadIdx.x % 4 * 2);
      sums[at] *= scale, sums[at + 2] *= scale;
    }
  }
};

// Call body() with the encoding of a matrix that an Fp8Decoder takes.
template <class Body>
cudaError_t with_fp8_encoding(const Matrix& matrix, Body body) {
  if (matrix.groups != 1) return cudaErrorInvalidValue;
  switch (matrix.encoding) {
    case kInt4:
      return body(Integers<1, false>{});
    case kFp8:
      return body(Float8<false>{});
    case kFp4:
      return body(Float4<false>{});
    default:
      return cudaErrorInvalidValue;
  }
}
