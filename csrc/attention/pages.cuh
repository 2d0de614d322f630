// One warp's attention to blocks of the pool, which go from memory straight to registers.
//
// A dot product does not care about the order of its terms, so a lane loads whole 16-byte chunks
// and feeds them to mma() as if they were the dimensions that it is meant to hold. Scores are
// [head, token]; results are [dimension, head], which wastes no row on up to eight query heads.
//
// Eight lanes load 64 dimensions of a token, since a load in flight takes up whole lines of L1.
#pragma once

#include "attention/pool.cuh"
#include "attention/records.cuh"

constexpr int kGroupHeads = 8;  // query heads that share one pass over a KV head

// A block of keys or of values. A lane holds kChunks chunks of each of kTokens tokens.
template <class Stored, int kMaxSize, bool kKeys>
struct Page {
  static constexpr int kTokens = 4;
  static constexpr int kSpan = 64;  // dimensions that the warp loads at once
  static constexpr int kChunks = kMaxSize / kSpan;
  static_assert(kMaxSize % kSpan == 0, "a warp loads whole spans of a head");
  static_assert(kSpan * kBlockSize == 32 * kTokens * kChunk,
                "the lanes' chunks must cover a block of the pool exactly");

  RawChunk<Stored> chunks[kTokens][kChunks];

  // How far a lane's token i is from its first.
  DEVICE static constexpr int step(int i) { return 8 * (i / 2) + i % 2; }

  DEVICE static int token(int i) {
    const int lane = threadIdx.x % 32;
    return step(i) + 2 * (kKeys ? lane / 8 : lane % 4);
  }

  DEVICE static int dimension(int chunk) {
    const int lane = threadIdx.x % 32;
    return kSpan * chunk + kChunk * (kKeys ? lane % 8 : lane / 4);
  }

  DEVICE void load(const Stored* block, int head_size, int tokens, uint64_t policy) {
    // One moving address takes fewer registers than one for each token.
    const Stored* from = block + unsigned(token(0) * head_size + dimension(0));
    const int left = tokens - token(0);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const bool present = step(i) < left && dimension(c) < head_size;
        chunks[i][c] = load_chunk(from + kSpan * c, present, policy);
      }
      from += unsigned((step(i + 1) - step(i)) * head_size);
    }
  }

  // Take one token from `head`, which is in shared memory, as it has not reached the pool yet.
  DEVICE void insert(int new_token, const Stored* head) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (step(i) != new_token - token(0)) continue;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        chunks[i][c] = *reinterpret_cast<const RawChunk<Stored>*>(head + dimension(c));
      }
    }
  }
};

// A softmax-weighted sum of values that is built up block by block. Scores are in base 2.
template <class T, class Stored, int kMaxSize>
struct RunningSum {
  using Keys = Page<Stored, kMaxSize, true>;
  using Values = Page<Stored, kMaxSize, false>;

  float sums[Values::kChunks][4][4] = {};
  float best = kNoScore;  // of head lane / 4
  float total = 0;        // this lane's share of that head's weights

  // Put the chunk that starts at dimension `first` where score() finds it as part of an operand.
  DEVICE static void store_query(T* query, int first, const Floats& x) {
    uint32_t* words = reinterpret_cast<uint32_t*>(query + first / 64 * 64 + first % 32);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i / 2 * 16 + i % 2 * 2 + first / 32 % 2] = narrow<T>(x.at[2 * i], x.at[2 * i + 1]);
    }
  }

  // Scores of head lane / 4, whose `query` this is, for tokens Values::token(0) to (3). A token has
  // two columns of the product, and a head two rows: one for each half of a span.
  DEVICE static void score(float (&scores)[4], const T* query, const Keys& keys) {
    const uint32_t operands = shared_address(query) + threadIdx.x % 4 * 16;
#pragma unroll
    for (int first = 0; first < 4; first += 2) {
      float products[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * Keys::kChunks; ++i) {
        const auto q = load_shared_4(operands + 64 * i);
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const RawChunk<Stored>& k = keys.chunks[first + odd][i / 2];
          mma<T>(products[odd], q.at, pair_of<T, Stored>(k, i % 2 * 2),
                 pair_of<T, Stored>(k, i % 2 * 2 + 1));
        }
      }
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) scores[first + odd] = products[odd][0] + products[odd][3];
    }
  }

  DEVICE void add(const float (&scores)[4], const Values& values) {
    float highest = fmaxf(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), best);
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
    const float decay = exp2f(best - highest);
    best = highest;
    float weights[4];
    total *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) total += weights[i] = exp2f(scores[i] - highest);

    const int even_head_lane = threadIdx.x % 4 * 8;
    const float decays[] = {__shfl_sync(~0u, decay, even_head_lane),
                            __shfl_sync(~0u, decay, even_head_lane + 4)};
    const uint32_t b0 = narrow<T>(weights[0], weights[1]), b1 = narrow<T>(weights[2], weights[3]);
#pragma unroll
    for (int c = 0; c < Values::kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t a[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {  // from pairs of dimensions to pairs of tokens
          a[r] = __byte_perm(pair_of<T, Stored>(values.chunks[r / 2 * 2][c], i),
                             pair_of<T, Stored>(values.chunks[r / 2 * 2 + 1][c], i),
                             r % 2 ? 0x7632 : 0x5410);
          sums[c][i][r] *= decays[r % 2];
        }
        mma<T>(sums[c][i], a, b0, b1);
      }
    }
  }

  // Write one record for each head.
  DEVICE void save(float* records, int record_size, int heads) const {
    const int lane = threadIdx.x % 32;
    const float2 statistics{best, sum_lanes<4>(total)};
    if (lane % 4 == 0 && lane / 4 < heads) {
      *reinterpret_cast<float2*>(records + lane / 4 * record_size + kMaxSize) = statistics;
    }
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int head = 2 * (lane % 4) + odd;
      if (head >= heads) continue;
#pragma unroll
      for (int c = 0; c < Values::kChunks; ++c) {
        Floats chunk;
#pragma unroll
        for (int d = 0; d < kChunk; ++d) chunk.at[d] = sums[c][d / 2][d % 2 * 2 + odd];
        chunk.store(records + head * record_size + Values::dimension(c));
      }
    }
  }
};
