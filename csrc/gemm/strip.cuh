// One warp's product of its strip of a tile, with the mma instruction that every card has.
#pragma once

#include "gemm/encodings.cuh"
#include "gemm/fp8_operands.cuh"

// With few tokens it is cheaper to scale the sums once for a tile than every weight.
template <class Encoding, int kTokens>
constexpr bool kScalesSums = Encoding::kOneScale && kTokens <= 32;

// Add to `sums`. `row_of(eight, quarter)` is the shared address that this lane gives to
// load_matrices() for some eight tokens and a quarter of the tile's inputs.
template <class T, class Encoding, int kSums, class Rows>
DEVICE void multiply_strip(float (&sums)[kSums], const Matrix& matrix, const Strip<Encoding>& strip,
                           Rows row_of) {
  static_assert(kSums % 4 == 0, "mma takes eight tokens at a time, and gives a lane four sums");
  constexpr bool kScaleSums = kScalesSums<Encoding, 2 * kSums>;
  // One chain of dependent products would leave the tensor core waiting.
  constexpr int kChains = kScaleSums && kSums == 4 ? 2 : 1;
  float tile_sums[kChains][kSums] = {};
  Decoder<T, Encoding> decoder{matrix};
  decoder.start(strip, 0);
  const Words<Encoding::kPlanes> halves[] = {strip.load_half(0), strip.load_half(1)};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2][4];
#pragma unroll
    for (int fragment = 2 * quarter; fragment < 2 * quarter + 2; ++fragment) {
      if (fragment > 0) decoder.start(strip, fragment);
      decoder.template decode<!kScaleSums>(a[fragment % 2], halves[fragment / 4], fragment % 4);
    }
#pragma unroll
    for (int eight = 0; eight < kSums / 4; ++eight) {
      const uint4 b = load_matrices(row_of(eight, quarter));
      mma<T>((kScaleSums ? tile_sums[0] : sums) + 4 * eight, a[0], b.x, b.y);
      mma<T>((kScaleSums ? tile_sums[kChains - 1] : sums) + 4 * eight, a[1], b.z, b.w);
    }
  }
  if constexpr (kScaleSums) {
#pragma unroll
    for (int i = 0; i < (kChains - 1) * kSums; ++i) tile_sums[0][i] += tile_sums[kChains - 1][i];
    add_scaled(sums, tile_sums[0], decoder);
  }
}

// The same in FP8, where the 64 bytes that `row_of` points to are half of the tile's inputs.
template <class Encoding, int kSums, class Rows>
DEVICE void multiply_strip_in_fp8(float (&sums)[kSums], const Matrix& matrix,
                                  const Strip<Encoding>& strip, Rows row_of) {
  float tile_sums[kSums] = {};
  Fp8Decoder<Encoding> decoder{matrix};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[2][4];
    decode_half_in_fp8(a, decoder, strip, half);
#pragma unroll
    for (int eight = 0; eight < kSums / 4; ++eight) {
      const uint4 b = load_matrices(row_of(eight, half));
      mma<e4m3>(tile_sums + 4 * eight, a[0], b.x, b.y);
      mma<e4m3>(tile_sums + 4 * eight, a[1], b.z, b.w);
    }
  }
  add_scaled(sums, tile_sums, decoder);
}
