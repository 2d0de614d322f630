// Turning packed values into pairs of 16-bit floats, in as few instructions as possible. The
// card's own conversions are too slow to keep up with its memory.
#pragma once

#include "common/numbers.cuh"

// `ones` where the mask has ones, and `zeros` elsewhere.
DEVICE uint32_t blend(uint32_t mask, uint32_t ones, uint32_t zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(ones) : "r"(zeros), "r"(mask));
  return ones;
}

// Byte i of the result is the one of these eight that nibble i of the selector names.
DEVICE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
  return first;
}

// The distance between each byte of one word and that of the other.
DEVICE uint32_t distances(uint32_t first, uint32_t second) {
  asm("vabsdiff4.u32.u32.u32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(0));
  return first;
}

// Two instructions turn the integers under `mask`, in each half of a word, into
// `(integer - zero) / kDivisor`, exactly. An upper nibble is converted where it is, which saves a
// shift.
template <class T>
struct FromInteger;

// The integer goes into the mantissa of a power of two, which cancels against the zero point's.
template <>
struct FromInteger<half> {
  static constexpr float kDivisor = 1;
  uint32_t mask;
  int nibbles_up;

  DEVICE uint32_t offset() const { return 0x64006400 - 0x10001000 * nibbles_up; }

  DEVICE half2 zero_term(uint32_t zero) const {
    return bit_cast<half2>(offset() + zero * (0x00010001 << 4 * nibbles_up));
  }

  DEVICE half2 operator()(uint32_t word, half2 zero_term) const {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;"  // word & mask | offset
        : "+r"(word)
        : "r"(mask << 4 * nibbles_up), "r"(offset()));
    return __hsub2(bit_cast<half2>(word), zero_term);
  }
};

// Another way: a byte, read as a float16, is itself times 2^-24, and as a bfloat16, times 2^-133.
template <class T>
struct FromSubnormal {
  static constexpr float kDivisor = 1024;  // no factor that T can hold makes up for all of that
  uint32_t mask;
  int nibbles_up;

  DEVICE Pair<T> factor() const {
    return bit_cast<Pair<T>>(kIsHalf<T> ? 0x74007400 - 0x10001000 * nibbles_up
                                        : 0x7d007d00 - 0x02000200 * nibbles_up);
  }

  DEVICE Pair<T> zero_term(uint32_t zero) const {
    return __hmul2(bit_cast<Pair<T>>(zero * (0x00010001 << 4 * nibbles_up)), __hneg2(factor()));
  }

  DEVICE Pair<T> operator()(uint32_t word, Pair<T> zero_term) const {
    return multiply_add(bit_cast<Pair<T>>(word & mask << 4 * nibbles_up), factor(), zero_term);
  }
};

// Its mantissa is too short for the first way.
template <>
struct FromInteger<bfloat16> : FromSubnormal<bfloat16> {};

template <class T>
constexpr int kMantissaBits = kIsHalf<T> ? 10 : 7;

// The small floats at bit `place` of each half of a word, times 2^(their exponent's bias - T's).
// Their bits only move, so that subnormal values come out right too.
template <class T, int kBits, int kMantissa>
DEVICE Pair<T> from_small_float(uint32_t word, int place) {
  constexpr int kLowest = kMantissaBits<T> - kMantissa;
  static_assert(kLowest >= 0 && kLowest + kBits <= 16, "T must be the wider in both its fields");
  constexpr uint32_t kSigns = 0x80008000, kRest = ((1 << (kBits - 1)) - 1 << kLowest) * 0x00010001;
  // Two nibbles that are this far apart can move together, without either's bits in the other's
  // way.
  constexpr int kApart = kBits > 4 ? 0 : kIsHalf<T> ? 8 : 4;
  const int upper = place | kApart;
  const uint32_t rest = upper > kLowest ? word >> (upper - kLowest) : word << (kLowest - upper);
  const uint32_t moved = blend(kSigns | kSigns >> kApart, word << (16 - kBits - upper), rest);
  return bit_cast<Pair<T>>(moved << (upper - place) & (kSigns | kRest));
}

// Look up a word's eight nibbles in a table of 16-bit numbers, whose sixteen low bytes come before
// its high ones. Byte i of the word gives pair i.
DEVICE void look_up(uint32_t (&pairs)[4], uint32_t word, const uint32_t (&table)[8]) {
  const uint32_t entries = word & 0x77777777;  // within a half of the table
  const uint32_t halves = blend(0x44444444, word >> 1, 0x32103210);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto four_bytes = [&](const uint32_t* bytes) {
      return pick_bytes(pick_bytes(bytes[0], bytes[1], entries >> 16 * i),
                        pick_bytes(bytes[2], bytes[3], entries >> 16 * i), halves >> 16 * i);
    };
    const uint32_t low = four_bytes(table), high = four_bytes(table + 4);
    pairs[2 * i] = pick_bytes(low, high, 0x5140);
    pairs[2 * i + 1] = pick_bytes(low, high, 0x7362);
  }
}

// The number of the even or the odd channel, twice. It costs no instruction.
template <class Two>
DEVICE Two of_channel(Two both, int channel) {
  return channel ? Two(both.y, both.y) : Two(both.x, both.x);
}

// The scales of a lane's two channels.
template <class T>
struct Scales {
  float2 exact;
  Pair<T> rounded;
  Pair<T> rests;  // what bfloat16 cannot hold of them

  DEVICE void set(float even, float odd) {
    exact = {even, odd};
    const uint32_t both = narrow<T>(even, odd);
    rounded = bit_cast<Pair<T>>(both);
    rests = bit_cast<Pair<T>>(narrow<T>(even - widen<T>(both).x, odd - widen<T>(both).y));
  }

  DEVICE Pair<T> times(Pair<T> value, int channel) const {
    if constexpr (kIsHalf<T>) return __hmul2(value, of_channel(rounded, channel));
    return multiply_add(value, of_channel(rounded, channel),
                        __hmul2(value, of_channel(rests, channel)));
  }

  DEVICE Pair<T> times_plus(Pair<T> value, int channel, Pair<T> offsets) const {
    Pair<T> offset = of_channel(offsets, channel);
    if constexpr (!kIsHalf<T>) offset = multiply_add(value, of_channel(rests, channel), offset);
    return multiply_add(value, of_channel(rounded, channel), offset);
  }
};
