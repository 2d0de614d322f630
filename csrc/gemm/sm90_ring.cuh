// Hopper's ring of slots in shared memory, and the loop in which eight warps multiply them.
//
// wgmma takes only its left operand from registers, so this computes the transposed product:
// decoded weights on the left, activations from shared memory on the right. Each warp decodes one
// strip of every tile while its previous fragments are being multiplied. From 64 tokens on, the two
// warp groups take turns at the tensor cores, so that they do not both decode at once.
//
// Up to 16 tokens the warps use mma instead. It gets through a full ring sooner, and its few
// registers leave room on the SM for the next kernel.
#pragma once

#include "common/hopper.cuh"
#include "common/wgmma.cuh"
#include "gemm/strip.cuh"

constexpr int kConsumerThreads = 32 * kStrips;

// How this ring decodes an encoding for so many tokens.
template <class Encoding, int kTokens>
using Sm90Encoding = std::conditional_t<std::is_same_v<Encoding, Integers<1, false>> &&
                                            kScalesSums<Encoding, kTokens>,
                                        ByteIntegers, Encoding>;

// A slot is a tile of weights and its boxes of activations, swizzled as TMA leaves them. The kernel
// sets up the barriers and fills the slots. Every consumer thread arrives on `emptied`.
template <class T, class Encoding, int kTokens>
struct Sm90Ring {
  static constexpr bool kUsesWgmma = kTokens > 16;
  static constexpr bool kScaleSums = kIsFp8<T> || kScalesSums<Encoding, kTokens>;
  static constexpr bool kTakesTurns = kTokens >= 64;
  static constexpr int kRowBytes = 2 * kBoxColumns;
  static constexpr int kBoxBytes = kTokens * kRowBytes;
  static constexpr int kBoxes = sizeof(T);
  static constexpr int kOperands = kIsFp8<T> ? 2 : 4;  // in half a strip
  static_assert(kRowBytes == kTileSize, "a box holds a byte for each of a tile's inputs");
  static_assert(kUsesWgmma || !kIsFp8<T>, "Hopper's mma has no FP8 tensor cores behind it");
  static_assert(kBoxBytes % 1024 == 0, "the swizzle repeats every eight tokens");
  static_assert(kTokens <= 256, "neither wgmma nor a box takes more tokens");

  using Sums = float[kTokens / 2];
  using Fragments = uint32_t[kOperands][4];

  const Matrix& matrix;
  int stages;
  uint32_t boxes;     // [stages][kBoxes], on a boundary of 1024 bytes
  uint32_t tiles;     // [stages]
  uint32_t barriers;  // [stages][2]

  DEVICE Sm90Ring(const Matrix& matrix, int stages, uint8_t* memory, uint64_t* barriers)
      : matrix(matrix), stages(stages), barriers(kept_uniform(shared_address(barriers))) {
    boxes = kept_uniform(shared_address(memory));
    tiles = boxes + stages * kBoxes * kBoxBytes;
  }

  static int slot_bytes(const Matrix& matrix) { return kBoxes * kBoxBytes + matrix.tile_bytes; }
  DEVICE int tile_bytes() const { return Encoding::bytes(matrix); }
  DEVICE uint32_t tile(int slot) const { return tiles + slot * tile_bytes(); }
  DEVICE uint32_t box(int slot, int which) const {
    return boxes + (kBoxes * slot + which) * kBoxBytes;
  }
  DEVICE Barrier filled(int slot) const { return {barriers + 16 * slot}; }
  DEVICE Barrier emptied(int slot) const { return {barriers + 16 * slot + 8}; }
  DEVICE Strip<Encoding> first_strip() const { return Strip<Encoding>::in_tile(tiles, matrix); }

  // Add the products of the next `steps` slots to `sums`. `first` is from first_strip().
  DEVICE void accumulate(Sums& sums, RingCursor& at, const Strip<Encoding>& first,
                         int steps) const {
    if constexpr (kUsesWgmma) {
      accumulate_by_wgmma(sums, at, first, steps);
    } else {
      accumulate_by_mma(sums, at, first, steps);
    }
  }

 private:
  // A slot is worked through in two batches of four fragments: half of a strip each.
  DEVICE static void decode(Fragments& a, Decoder<T, Encoding>& decoder,
                            const Strip<Encoding>& strip, int half) {
    const auto words = strip.load_half(half);
#pragma unroll
    for (int fragment = 0; fragment < 4; ++fragment) {
      decoder.start(strip, 4 * half + fragment);
      decoder.template decode<!kScaleSums>(a[fragment], words, fragment);
      pin(a[fragment]);
    }
  }

  DEVICE static void decode(Fragments& a, Fp8Decoder<Encoding>& decoder,
                            const Strip<Encoding>& strip, int half) {
    decode_half_in_fp8(a, decoder, strip, half);
    pin(a);
  }

  DEVICE void multiply(Sums& sums, const Fragments& a, int slot, int half) const {
    const uint64_t activations =
        describe_operand(kIsFp8<T> ? box(slot, 0) + half * kRowBytes / 2 : box(slot, half));
    wgmma_fence();
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand) {
      const bool starts_afresh = kScaleSums && half == 0 && operand == 0;
      wgmma<T>(sums, a[operand], activations + 2 * operand, !starts_afresh);
    }
    wgmma_commit();
  }

  DEVICE void accumulate_by_wgmma(Sums& sums, RingCursor& at, const Strip<Encoding>& first,
                                  int steps) const {
    const auto strip = [&](int slot) { return first.moved_by(slot * tile_bytes()); };
    Sums tile_sums;
    Sums& target = kScaleSums ? tile_sums : sums;
    Fragments a[2];
    std::conditional_t<kIsFp8<T>, Fp8Decoder<Encoding>, Decoder<T, Encoding>> decoder{matrix};
    const int group = kept_uniform(threadIdx.x / 128), my_turn = 1 + group, their_turn = 2 - group;
    if (kTakesTurns && group == 1) arrive_at(their_turn);
    filled(at.slot).wait(at.phase);
    decode(a[0], decoder, strip(at.slot), 0);
    decode(a[1], decoder, strip(at.slot), 1);
    for (int step = 0; step < steps; ++step) {
      const int slot = at.slot;
      const bool more = step + 1 < steps;
      at.advance(stages);
      [[maybe_unused]] const auto this_tile = decoder;
      pin(target);
      if (kTakesTurns) wait_at(my_turn);
      multiply(target, a[0], slot, 0);
      if (kTakesTurns && (group == 0 || more)) arrive_at(their_turn);
      multiply(target, a[1], slot, 1);
      wgmma_wait<1>();  // frees the first set of fragments
      if (more) {
        filled(at.slot).wait(at.phase);
        decode(a[0], decoder, strip(at.slot), 0);
      }
      wgmma_wait<0>();
      pin(target);
      if constexpr (kScaleSums) add_scaled(sums, tile_sums, this_tile);
      emptied(slot).arrive();  // every lane: it is as fast, and racecheck can follow it
      if (more) decode(a[1], decoder, strip(at.slot), 1);
    }
  }

  // An arrival does not wait for the warp's queued loads, and TMA could then overwrite what they
  // have yet to read. So its address is made to depend on sums that all those loads feed.
  DEVICE void release_after(const Sums& sums, int slot) const {
    const uint32_t zero = stages >> 8;  // which the compiler cannot know
    const uint32_t both = __float_as_uint(sums[0]) | __float_as_uint(sums[kTokens / 2 - 1]);
    Barrier{emptied(slot).address + (both & zero)}.arrive();
  }

  DEVICE void accumulate_by_mma(Sums& sums, RingCursor& at, const Strip<Encoding>& first,
                                int steps) const {
    // TMA leaves the 16-byte chunk c of a box's row r in place c ^ r % 8.
    const int lane = threadIdx.x % 32;
    const uint32_t row = kept(boxes + lane % 8 * kRowBytes + (lane / 8 ^ lane % 8) * 16);
    for (int step = 0; step < steps; ++step, at.advance(stages)) {
      const auto row_of = [&](int eight, int quarter) {
        const int half = 2 * at.slot + quarter / 2;
        return (row ^ quarter % 2 * 64) + half * kBoxBytes + eight * 8 * kRowBytes;
      };
      filled(at.slot).wait(at.phase);
      multiply_strip<T>(sums, matrix, first.moved_by(at.slot * tile_bytes()), row_of);
      release_after(sums, at.slot);
    }
  }
};
