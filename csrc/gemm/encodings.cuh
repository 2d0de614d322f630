// The encodings of a tile's weights, and how a lane decodes each into tensor-core operands.
//
// A Decoder is given a strip's fragments in order. start() fetches the scales that change with the
// fragment, and decode() gives its four registers as the weights themselves. If a tile has one
// scale for each channel, decode<false>() leaves it out, and add_scaled() applies it to the sums.
#pragma once

#include "common/launch.cuh"
#include "gemm/conversions.cuh"
#include "gemm/tile.cuh"

template <int kPlaneCount, bool kSmallGroups, int kBytesOfSubgroup = 0>
struct TileShape {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kSubgroupBytes = kBytesOfSubgroup;  // for each channel
  static constexpr bool kOneScale = !kSmallGroups;
  static constexpr int kMaxBytes = kPlanes * kPlaneBytes +
                                   (kSmallGroups ? kMaxGroups : 1) * kGroupBytes +
                                   kFragments * kTileSize * kSubgroupBytes;

  DEVICE static int bytes(const Matrix& matrix) {
    return kOneScale && !kSubgroupBytes ? kMaxBytes : matrix.tile_bytes;
  }

  DEVICE static int groups(const Matrix& matrix) { return kSmallGroups ? matrix.groups : 1; }

  DEVICE static constexpr bool may_start_group(int fragment) {
    return fragment % (kSmallGroups ? kFragments / kMaxGroups : kFragments) == 0;
  }
};

template <class T, class Encoding>
struct Decoder;

template <class T, int kPlanes>
DEVICE FromInteger<T> integers_of(int channel) {
  static_assert(kPlanes <= 2, "an integer has 4 or 8 bits");
  return kPlanes == 1 ? FromInteger<T>{0x000f000f, channel} : FromInteger<T>{0x00ff00ff, 0};
}

// A group's word is the top 24 bits of a float32 scale, then the zero point.
template <int kPlanes, bool kSmallGroups>
struct Integers : TileShape<kPlanes, kSmallGroups> {
  DEVICE static float scale_of(uint32_t word) { return __uint_as_float(word & ~0xffu); }
};

template <class T, int kPlanes, bool kSmallGroups>
struct Decoder<T, Integers<kPlanes, kSmallGroups>> {
  using Encoding = Integers<kPlanes, kSmallGroups>;
  const Matrix& matrix;
  Scales<T> scales;
  Pair<T> zeros[2];

  DEVICE void start(const Strip<Encoding>& strip, int fragment) {
    if (!Encoding::may_start_group(fragment)) return;
    const uint2 words = strip.group(fragment, Encoding::groups(matrix));
    zeros[0] = integers_of<T, kPlanes>(0).zero_term(words.x & 0xff);
    zeros[1] = integers_of<T, kPlanes>(1).zero_term(words.y & 0xff);
    constexpr float kDivisor = FromInteger<T>::kDivisor;
    scales.set(Encoding::scale_of(words.x) * kDivisor, Encoding::scale_of(words.y) * kDivisor);
  }

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<kPlanes>& words, int fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words.of(fragment, i) >> i / 2 * 8;
      const Pair<T> value = integers_of<T, kPlanes>(i % 2)(word, zeros[i % 2]);
      a[i] = bit_cast<uint32_t>(kScaled ? scales.times(value, i % 2) : value);
    }
  }
};

// Unscaled 4-bit values without their shifts, which gains only in Hopper's kernels. The odd channel
// is given whole bytes: 16 times its own values, plus the even channel's.
struct ByteIntegers : Integers<1, false> {};

template <class T>
struct Decoder<T, ByteIntegers> {
  const Matrix& matrix;
  float2 scales;
  Pair<T> zeros[2];

  DEVICE static FromSubnormal<T> bytes() { return {~0u, 0}; }

  DEVICE void start(const Strip<ByteIntegers>& strip, int fragment) {
    if (fragment > 0) return;
    const uint2 words = strip.group(0, 1);
    zeros[0] = bytes().zero_term(words.x & 0xff);
    zeros[1] = bytes().zero_term((words.x + 16 * words.y) & 0xff);
    scales = {ByteIntegers::scale_of(words.x), ByteIntegers::scale_of(words.y)};
  }

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<1>& words, int fragment) const {
    static_assert(!kScaled, "only the sums of the two channels can be taken apart");
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words.of(fragment, i);
      const uint32_t both = i < 2 ? word & 0x00ff00ff : pick_bytes(word, 0, 0x4341);
      a[i] = bit_cast<uint32_t>(bytes()(i % 2 ? both : both & 0x000f000f, zeros[i % 2]));
    }
  }
};

// Add the sums of a tile's unscaled weights. Both are in mma() layout.
template <int kCount, class AnyDecoder>
DEVICE void add_scaled(float (&sums)[kCount], const float (&unscaled)[kCount],
                       const AnyDecoder& decoder) {
  const float2 scales = decoder.scales.exact;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] += unscaled[i] * (i % 4 < 2 ? scales.x : scales.y);
}

template <int kCount, class T>
DEVICE void add_scaled(float (&sums)[kCount], const float (&unscaled)[kCount],
                       const Decoder<T, ByteIntegers>& decoder) {
  const float even = decoder.scales.x * FromSubnormal<T>::kDivisor;
  const float odd = decoder.scales.y * (FromSubnormal<T>::kDivisor / 16);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sums[i] += i % 4 < 2 ? unscaled[i] * even : (unscaled[i] - unscaled[i - 2]) * odd;
  }
}

// A group's word is a float16 scale and a float16 offset, and a subgroup has a signed byte that
// multiplies each. kCoarse is for subgroups of 32.
template <int kPlanes, bool kCoarse>
struct OffsetIntegers : TileShape<kPlanes, true, 2> {};

// Four lanes have the same channels, so each works out the terms of a quarter of the tile for all.
// The offset is moved to the middle value. It is small there, so rounding it loses nothing.
template <class T, int kPlanes, bool kCoarse>
struct Decoder<T, OffsetIntegers<kPlanes, kCoarse>> {
  using Encoding = OffsetIntegers<kPlanes, kCoarse>;
  struct Terms {
    Scales<T> scales;
    Pair<T> offsets;
  };
  static constexpr int kOwn = kCoarse ? 1 : 2;
  const Matrix& matrix;
  Terms own[kOwn];
  Terms terms;

  DEVICE void work_out_own(const Strip<Encoding>& strip) {
    const int first = threadIdx.x % 4 * 2;
    const uint2 words = strip.group(first, matrix.groups);
    const float2 even = widen<half>(words.x), odd = widen<half>(words.y);  // scale and offset
    const float middle = matrix.middle, divisor = FromInteger<T>::kDivisor;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const auto bytes = bit_cast<char4>(strip.subgroup(first + i, kCoarse ? 4 : matrix.subgroups));
      const float2 scale = {even.x * bytes.x, odd.x * bytes.z};
      own[i].scales.set(scale.x * divisor, scale.y * divisor);
      own[i].offsets = bit_cast<Pair<T>>(
          narrow<T>(middle * scale.x + even.y * bytes.y, middle * scale.y + odd.y * bytes.w));
    }
  }

  DEVICE void start(const Strip<Encoding>& strip, int fragment) {
    if (fragment == 0) work_out_own(strip);
    if (fragment % 2 >= kOwn) return;
    const Terms& offered = own[fragment % 2];
    const auto fetch = [&](Pair<T> pair) { return __shfl_sync(~0u, pair, fragment / 2, 4); };
    terms.offsets = fetch(offered.offsets);
    terms.scales.rounded = fetch(offered.scales.rounded);
    if constexpr (!kIsHalf<T>) terms.scales.rests = fetch(offered.scales.rests);
  }

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<kPlanes>& words, int fragment) const {
    static_assert(kScaled, "an offset cannot be applied to the sums");
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const FromInteger<T> convert = integers_of<T, kPlanes>(i % 2);
      const uint32_t word = words.of(fragment, i) >> i / 2 * 8;
      const Pair<T> value = convert(word, convert.zero_term(matrix.middle));
      a[i] = bit_cast<uint32_t>(terms.scales.times_plus(value, i % 2, terms.offsets));
    }
  }
};

// E4M3 values. A group's word is a float32 scale.
template <bool kSmallGroups>
struct Float8 : TileShape<2, kSmallGroups> {};

template <class T, bool kSmallGroups>
struct Decoder<T, Float8<kSmallGroups>> {
  using Encoding = Float8<kSmallGroups>;
  const Matrix& matrix;
  Scales<T> scales;

  DEVICE void start(const Strip<Encoding>& strip, int fragment) {
    if (!Encoding::may_start_group(fragment)) return;
    const float2 words = bit_cast<float2>(strip.group(fragment, Encoding::groups(matrix)));
    scales.set(0x1p8f * words.x, 0x1p8f * words.y);
  }

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<2>& words, int fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pair<T> value = from_small_float<T, 8, 3>(words.of(fragment, i), words.place(i));
      // bfloat16 comes out 2^120 too small, and float16 only 2^8.
      if constexpr (!kIsHalf<T>) value = __hmul2(value, __float2bfloat162_rn(0x1p112f));
      a[i] = bit_cast<uint32_t>(kScaled ? scales.times(value, i % 2) : value);
    }
  }
};

// E2M1 values. A subgroup's byte 8e + m stands for (1 + m / 8) * 2^(e - 29), whose product with a
// value is exact in both types. The group's word is a float32 scale. kCoarse is for subgroups
// of 32.
template <bool kCoarse>
struct Float4 : TileShape<1, false, 1> {};

template <class T, bool kCoarse>
struct Decoder<T, Float4<kCoarse>> {
  const Matrix& matrix;
  Scales<T> scales;
  Pair<T> factors;  // the subgroup's, times what from_small_float() leaves out

  DEVICE void start(const Strip<Float4<kCoarse>>& strip, int fragment) {
    if (fragment == 0) {
      const float2 words = bit_cast<float2>(strip.group(0, 1));
      scales.set(words.x, words.y);
    }
    if (kCoarse && fragment % 2) return;
    const uint32_t both = strip.subgroup(fragment, kCoarse ? 4 : matrix.subgroups);
    const uint32_t bytes = pick_bytes(both, 0, 0x4140);
    factors = bit_cast<Pair<T>>((bytes << (kMantissaBits<T> - 3)) + (kIsHalf<T> ? 0 : 0x70007000));
  }

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<1>& words, int fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pair<T> value = from_small_float<T, 4, 1>(words.of(fragment, i), words.place(i));
      value = __hmul2(value, of_channel(factors, i % 2));
      a[i] = bit_cast<uint32_t>(kScaled ? scales.times(value, i % 2) : value);
    }
  }
};

// Entries of the matrix's code book, with each register's two in one byte. A group's word is a
// float32 scale.
struct Codes : TileShape<1, true> {};

template <class T>
struct Decoder<T, Codes> {
  const Matrix& matrix;
  Scales<T> scales;

  template <class Encoding>
  DEVICE void start(const Strip<Encoding>& strip, int fragment) {
    if (!Codes::may_start_group(fragment)) return;
    const float2 words = bit_cast<float2>(strip.group(fragment, matrix.groups));
    scales.set(words.x, words.y);
  }

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<1>& words, int fragment) const {
    static_assert(kScaled, "the sums can take only one scale for a tile");
    look_up(a, words.of(fragment, 0), matrix.code_book);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = bit_cast<uint32_t>(scales.times(bit_cast<Pair<T>>(a[i]), i % 2));
    }
  }
};

// The same, from a table of every byte's two entries that the block keeps in shared memory. That
// takes a third of the instructions. Each lane has a copy in its own bank.
struct TabledCodes : Codes {
  static constexpr int kTableBytes = 256 * 32 * 4;

  DEVICE static uint32_t* table() {
    __shared__ __align__(16) uint32_t pairs[kTableBytes / 4];
    return pairs;
  }

  // A block's first 256 threads call this, and then it synchronizes.
  DEVICE static void fill_table(const Matrix& matrix) {
#pragma unroll
    for (int at = 0; at < kTableBytes / 4; at += 4 * 256) {
      uint32_t pairs[4];
      look_up(pairs, (at + 4 * threadIdx.x) / 32, matrix.code_book);
      Vector<uint32_t, 4>{pairs[0], pairs[0], pairs[0], pairs[0]}.store(table() + at +
                                                                        4 * threadIdx.x);
    }
  }
};

template <class T>
struct Decoder<T, TabledCodes> : Decoder<T, Codes> {
  using Decoder<T, Codes>::scales;

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<1>& words, int fragment) const {
    const uint32_t own = shared_address(TabledCodes::table() + threadIdx.x % 32);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t entry =
          __dp4a(words.of(fragment, 0), 128u << 8 * i, own);  // byte i, times 128
      a[i] = bit_cast<uint32_t>(scales.times(bit_cast<Pair<T>>(load_shared<4>(entry)), i % 2));
    }
  }
};

// Weights in the activations' type, without groups.
struct Dense {
  static constexpr int kPlanes = 4, kSubgroupBytes = 0, kMaxBytes = kPlanes * kPlaneBytes;
  static constexpr bool kOneScale = false;

  DEVICE static int bytes(const Matrix&) { return kMaxBytes; }
  DEVICE static int groups(const Matrix&) { return 0; }
};

template <class T>
struct Decoder<T, Dense> {
  const Matrix& matrix;

  DEVICE void start(const Strip<Dense>&, int) {}

  template <bool kScaled>
  DEVICE void decode(uint32_t (&a)[4], const Words<4>& words, int fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = words.of(fragment, i);
  }
};

// Call body() with the encoding of a quantized matrix. kSpecialized adds faster forms for the
// commonest group sizes, each of which is one more kernel to compile.
template <bool kSpecialized, class Body>
cudaError_t with_encoding(const Matrix& matrix, Body body) {
  const bool special = matrix.groups == 1;
  switch (matrix.encoding) {
    case kInt4:
      return special ? body(Integers<1, !kSpecialized>{}) : body(Integers<1, true>{});
    case kInt8:
      return special ? body(Integers<2, !kSpecialized>{}) : body(Integers<2, true>{});
    case kOffsetInt4:
      return matrix.subgroups == 4 ? body(OffsetIntegers<1, kSpecialized>{})
                                   : body(OffsetIntegers<1, false>{});
    case kOffsetInt8:
      return body(OffsetIntegers<2, false>{});
    case kFp8:
      return special ? body(Float8<!kSpecialized>{}) : body(Float8<true>{});
    case kFp4:
      return matrix.subgroups == 4 ? body(Float4<kSpecialized>{}) : body(Float4<false>{});
    case kCodes:
      return body(Codes{});
    default:
      return cudaErrorInvalidValue;
  }
}
