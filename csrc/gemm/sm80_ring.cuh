// How a block without wgmma brings tiles to shared memory, for its warps to multiply.
//
// From Ampere on, cp.async fills a ring of slots. Turing has no cp.async and only 64 KiB, so it has
// one slot, and the next one waits in registers.
#pragma once

#include "gemm/sm80_warps.cuh"

// A slot is a tile of weights, then a row of activations for each token.
template <class T, class Encoding, int kTokens>
class Sm80Ring {
  static constexpr int kValueBytes = sizeof(T);
  static constexpr int kChunkValues = 16 / kValueBytes;
  // The padding spreads ldmatrix over all banks.
  static constexpr int kRowBytes = kValueBytes * kTileSize + 16;
  static constexpr int kTileRoom = Encoding::kMaxBytes;
  static constexpr int kSlotBytes = kTileRoom + kTokens * kRowBytes;
  static constexpr int kSharedLimit = 99 << 10;  // of sm_86, sm_89 and sm_120
  static constexpr int kStages = kSharedLimit / kSlotBytes < 4 ? kSharedLimit / kSlotBytes : 4;
  using Warp = Sm80Warp<T, Encoding, kTokens, kRowBytes>;
  static_assert(kStages >= 2, "one slot must fill while another is multiplied");
  static_assert(kSlotBytes <= 64 << 10, "Turing must have room for one slot");
  static_assert(kSlotBytes % 16 == 0, "a thread copies 16 aligned bytes at a time");
  static_assert(Warp::kScratchBytes <= kStages * kSlotBytes, "warps swap their sums in the ring");

  // The block copies this many bytes of a tile, or this many rows of activations, in one pass.
  static constexpr int kPassBytes = 16 * kTileThreads;
  static constexpr int kRowCopiers = kTileSize / kChunkValues;
  static constexpr int kPassRows = kTileThreads / kRowCopiers;
  static constexpr int kTilePasses = ceil_div(kTileRoom, kPassBytes);
  static constexpr int kRowPasses = ceil_div(kTokens, kPassRows);

  const Matrix& matrix;
  const uint4* x;
  // Where this thread's part of the next slot comes from. Counting x in chunks of 16 bytes saves
  // registers, and reaches 32 GiB. Past the last token, a chunk is negative.
  const uint8_t* tile;
  int chunks[kRowPasses];
  int inputs_left;

 public:
  static constexpr int kLeastBlocks = Warp::kLeastBlocks;  // in an SM, for __launch_bounds__

  static int bytes(int architecture) { return (architecture < 80 ? 1 : kStages) * kSlotBytes; }

  // `tiles` are those of the block's channels. `source_of(token)` is the row of x, or -1 past the
  // last token. Nothing is copied then: what shared memory holds spoils only sums that are dropped.
  template <class Source>
  DEVICE Sm80Ring(const Matrix& matrix, const uint8_t* tiles, const T* x, int inputs,
                  int first_tile, Source source_of)
      : matrix(matrix), x(reinterpret_cast<const uint4*>(x)) {
    const int input = first_tile * kTileSize + threadIdx.x % kRowCopiers * kChunkValues;
    tile = tiles + first_tile * matrix.tile_bytes + 16 * threadIdx.x;
    inputs_left = inputs - input;
#pragma unroll
    for (int pass = 0; pass < kRowPasses; ++pass) {
      const int source = source_of(pass * kPassRows + threadIdx.x / kRowCopiers);
      chunks[pass] = source < 0 ? INT32_MIN : (int64_t(source) * inputs + input) / kChunkValues;
    }
  }

  // Set the sums to the product of the next `steps` tiles.
  DEVICE void multiply(float (&sums)[kTokens / 2], uint8_t* ring, int steps) {
    Warp warp(matrix, shared_address(ring), shared_address(ring) + kTileRoom);
    if constexpr (kArchitecture < 80) {
      through_registers(warp, ring, steps);
    } else {
      through_ring(warp, ring, steps);
    }
    warp.total(sums, reinterpret_cast<float*>(ring));
  }

 private:
  // Call copy(pass, place in the slot, source, whether it exists) for this thread's part of a slot.
  template <class Copy>
  DEVICE void for_each_copy(Copy copy) const {
#pragma unroll
    for (int pass = 0; pass < kTilePasses; ++pass) {
      const int at = pass * kPassBytes + 16 * threadIdx.x;
      if (pass < Encoding::kPlanes * kPlaneBytes / kPassBytes || at < Encoding::bytes(matrix)) {
        copy(pass, at, tile + pass * kPassBytes, true);
      }
    }
    const int at = threadIdx.x / kRowCopiers * kRowBytes + threadIdx.x % kRowCopiers * 16;
#pragma unroll
    for (int pass = 0; pass < kRowPasses; ++pass) {
      const int first_row = kTileRoom + pass * kPassRows * kRowBytes;
      if (chunks[pass] >= 0) {
        copy(kTilePasses + pass, first_row + at, x + chunks[pass], inputs_left > 0);
      }
    }
  }

  DEVICE void advance() {
    tile += Encoding::bytes(matrix);
    inputs_left -= kTileSize;
#pragma unroll
    for (int& chunk : chunks) chunk += kRowCopiers;
  }

  DEVICE void through_ring(Warp& warp, uint8_t* ring, int steps) {
    const auto start_copy = [&](int step, int slot) {
      if (step < steps) {
        for_each_copy([&](int, int at, const void* from, bool present) {
          copy_async(ring + slot + at, from, present);
        });
      }
      commit_copies();
      advance();
    };
    for (int step = 0; step < kStages - 1; ++step) start_copy(step, step * kSlotBytes);
    constexpr int kLastSlot = (kStages - 1) * kSlotBytes;
#pragma unroll 1
    for (int step = 0, slot = 0, emptied = kLastSlot; step < steps; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      // A warp stalls while it starts copies, which many tokens leave time to do afterwards.
      constexpr bool kCopiesFirst = kTokens < 32 || kStages < 3;
      if (kCopiesFirst) start_copy(step + kStages - 1, emptied);
      warp.multiply(slot);
      if (!kCopiesFirst) start_copy(step + kStages - 1, emptied);
      emptied = slot;
      slot = slot == kLastSlot ? 0 : slot + kSlotBytes;
    }
  }

  DEVICE void through_registers(Warp& warp, uint8_t* slot, int steps) {
    using Chunk = Vector<uint32_t, 4>;
    Chunk held[kTilePasses + kRowPasses];
    const auto fetch = [&](int pass, int, const void* from, bool present) {
      held[pass] = present ? load_global<4>(from, evict_normally()) : Chunk{};
    };
    for_each_copy(fetch);
    for (int step = 0; step < steps; ++step) {
      __syncthreads();
      for_each_copy([&](int pass, int at, const void*, bool) {
        held[pass].store(reinterpret_cast<uint32_t*>(slot + at));
      });
      __syncthreads();
      advance();
      if (step + 1 < steps) for_each_copy(fetch);
      warp.multiply(0);
    }
  }
};
