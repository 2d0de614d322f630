// Instructions that compute a lane's register from others. The approximate ones are exact here.
#include "numbers.h"

namespace {

template <class Formula>
Action compute(const Instruction& in, Formula formula) {
  return
      [formula, to = in[0], a = in[1], b = in[2], c = in[3], d = in[4]](Warp& warp, Lanes lanes) {
        Register result;
        for (int i = 0; i < 32; ++i)
          result[i] = formula(warp[a][i], warp[b][i], warp[c][i], warp[d][i]);
        warp.set(to, result, lanes);
        return true;
      };
}

#define WORDS(formula) compute(in, [=](Word a, Word b, Word c, Word d) -> Word { return formula; })

Word permute(Word low, Word high, Word selector) {
  const Word bytes = high << 32 | uint32_t(low);
  Word result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = bytes >> 8 * (selector & 7);
    result |= Word(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

Word truth_table(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (int i = 0; i < 8; ++i) {
    result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -(table >> i & 1);
  }
  return result;
}

Word low_bits(Word count) {
  return uint8_t(count) >= 64 ? ~Word(0) : (Word(1) << uint8_t(count)) - 1;
}

// Call body(byte of a, byte of b, its place) four times, and add up the results.
template <class Body>
Word sum_over_bytes(Word a, Word b, Body body) {
  Word sum = 0;
  for (int at = 0; at < 32; at += 8) sum += body(int(a >> at & 255), int(b >> at & 255), at);
  return sum;
}

Action on_integers(const Instruction& in, const Type& type) {
  const Integer n(type);
  const int bits = type.bits;
  const auto wide = [=](Word word) { return n.is_signed ? __int128(int64_t(n(word))) : n(word); };
  if (in.is("add")) return WORDS(a + b);
  if (in.is("sub")) return WORDS(a - b);
  if (in.is("mul")) return in.has("hi") ? WORDS(wide(a) * wide(b) >> bits) : WORDS(n(a) * n(b));
  if (in.is("mad") && !in.has("hi")) return WORDS(n(a) * n(b) + c);
  if (in.is("div")) return WORDS(n(b) ? wide(a) / wide(b) : -1);
  if (in.is("rem")) return WORDS(n(b) ? wide(a) % wide(b) : -1);
  if (in.is("neg")) return WORDS(-a);
  if (in.is("abs")) return WORDS(n.rank(a) < 0 ? -a : a);
  if (in.is("min")) return WORDS(n.rank(a) < n.rank(b) ? a : b);
  if (in.is("max")) return WORDS(n.rank(a) > n.rank(b) ? a : b);
  if (in.is("and")) return WORDS(a & b);
  if (in.is("or")) return WORDS(a | b);
  if (in.is("xor")) return WORDS(a ^ b);
  if (in.is("not")) return WORDS(~a);
  if (in.is("shl")) return WORDS(uint32_t(b) < 64 ? a << uint32_t(b) : 0);
  if (in.is("shr") && n.is_signed) return WORDS(int64_t(n(a)) >> std::min<uint32_t>(b, 63));
  if (in.is("shr")) return WORDS(uint32_t(b) < 64 ? n(a) >> uint32_t(b) : 0);
  if (in.is("shf") && in.has("wrap")) {
    return in.has("l") ? WORDS((b << 32 | uint32_t(a)) << (c & 31) >> 32)
                       : WORDS((b << 32 | uint32_t(a)) >> (c & 31));
  }
  if (in.is("bfe")) {
    const auto extend = [=](Word field, Word size) {
      return n.is_signed && field >> uint8_t(size - 1) & 1 ? field | ~low_bits(size) : field;
    };
    return WORDS(extend(n(a) >> uint8_t(b) & low_bits(c), c));
  }
  if (in.is("bfi")) return WORDS(b ^ ((b ^ a << uint8_t(c)) & low_bits(d) << uint8_t(c)));
  if (in.is("popc")) return WORDS(std::popcount(n(a)));
  if (in.is("clz")) return WORDS(std::countl_zero(n(a)) - n.unused);
  if (in.is("prmt") && in.parts.size() == 2) return WORDS(permute(a, b, c));
  if (in.is("dp4a") && !in.has("s32")) {
    return WORDS(c + sum_over_bytes(a, b, [](int x, int y, int) { return Word(x * y); }));
  }
  if (in.is("vabsdiff4") && in.parts.size() == 4 && !in.has("s32")) {
    return WORDS(sum_over_bytes(a, b, [](int x, int y, int at) { return Word(abs(x - y)) << at; }));
  }
  if (in.is("lop3")) return WORDS(truth_table(a, b, c, d));
  return {};
}

template <class Formula>
Action floats(const Instruction& in, const Type& type, Formula formula) {
  return with_float(type, [&](auto as) {
    const auto one = [=](Word a, Word b, Word c) {
      return as.write(formula(as.read(a), as.read(b), as.read(c)));
    };
    if (type.count == 1) return WORDS(one(a, b, c));
    return WORDS(one(a, b, c) | one(a >> 16, b >> 16, c >> 16) << 16);
  });
}

#define FLOATS(formula) floats(in, type, [](float a, float b, float c) -> float { return formula; })

Action on_floats(const Instruction& in, const Type& type) {
  if (in.is("fma") && in.has("rm")) {
    const auto down = [](double x) { return float(x) > x ? std::nextafterf(x, -INFINITY) : x; };
    return floats(in, type, [=](double a, double b, double c) { return down(a * b + c); });
  }
  if (in.has("rz") || in.has("rm") || in.has("rp") || in.has("sat") || in.has("relu")) return {};
  if (in.is("add")) return FLOATS(a + b);
  if (in.is("sub")) return FLOATS(a - b);
  if (in.is("mul")) return FLOATS(a * b);
  if (in.is("fma")) return FLOATS(std::fma(a, b, c));
  if (in.is("div")) return FLOATS(a / b);
  if (in.is("neg")) return FLOATS(-a);
  if (in.is("abs")) return FLOATS(std::abs(a));
  if (in.is("min"))
    return in.has("NaN") ? FLOATS(a != a || a < b ? a : b) : FLOATS(std::fmin(a, b));
  if (in.is("max"))
    return in.has("NaN") ? FLOATS(a != a || a > b ? a : b) : FLOATS(std::fmax(a, b));
  if (in.is("copysign")) return FLOATS(std::copysign(b, a));
  if (in.is("rcp")) return FLOATS(1 / a);
  if (in.is("sqrt")) return FLOATS(std::sqrt(a));
  if (in.is("rsqrt")) return FLOATS(1 / std::sqrt(a));
  if (in.is("ex2")) return FLOATS(std::exp2(a));
  if (in.is("lg2")) return FLOATS(std::log2(a));
  if (in.is("tanh")) return FLOATS(std::tanh(a));
  return {};
}

// The outcomes that a comparison accepts: bits for less, equal, greater and unordered.
int accepted_by(const std::string& name) {
  static const std::string kNames[] = {"",    "lt",  "eq",  "le",  "gt",  "ne",  "ge", "num",
                                       "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"};
  const auto found = std::ranges::find(kNames, name);
  require(found != std::end(kNames), "an unknown comparison");
  return found - kNames;
}

Action compare(const Instruction& in, const Type& type) {
  const int accepted = accepted_by(in.parts[1]);
  const auto holds = [=](auto a, auto b) {
    return (accepted & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0;
  };
  if (in.operands.size() != 3) return {};
  if (const Integer n(type); !type.is_float()) return WORDS(holds(n.rank(a), n.rank(b)));
  return with_float(type, [&](auto as) { return WORDS(holds(as.read(a), as.read(b))); });
}

Action convert(const Instruction& in, const Type& to, const Type& from) {
  const Integer n(from), m(to);
  if (!to.is_float() && !from.is_float()) return in.has("sat") ? Action() : WORDS(m(n(a)));
  if (in.has("rz") || in.has("rm") || in.has("rp") || in.has("relu")) return {};
  if (to.kind == "f64" && from.kind == "f32") {
    return WORDS(std::bit_cast<Word>(double(Float32::read(a))));
  }
  if (!from.is_float()) {
    const auto write = Format::of(to).write;
    return WORDS(write(n.is_signed ? float(int64_t(n(a))) : float(n(a))));
  }
  float (*adjust)(float) = [](float x) { return x; };
  if (in.has("rni")) adjust = nearbyintf;
  if (in.has("rzi")) adjust = truncf;
  if (in.has("rmi")) adjust = floorf;
  if (in.has("rpi")) adjust = ceilf;
  if (in.has("sat") && to.is_float()) adjust = [](float x) { return fminf(fmaxf(x, 0), 1); };
  const auto read = Format::of(from).read;
  if (!to.is_float()) {
    const long double most = low_bits(to.bits - m.is_signed), least = m.is_signed ? -most - 1 : 0;
    const auto whole = [=](long double x) {
      return x != x ? 0 : __int128(std::clamp(x, least, most));
    };
    return WORDS(whole(adjust(read(a))));
  }
  const auto one = [=, write = Format::of(to).write](Word a) { return write(adjust(read(a))); };
  const int to_bits = to.bits, from_bits = from.bits;
  if (to.count == 1) return WORDS(one(a));
  if (from.count == 1) return WORDS(one(a) << to_bits | one(b));
  return WORDS(one(a >> from_bits) << to_bits | one(a));
}

}  // namespace

Action decode_arithmetic(const Instruction& in) {
  const Type type(in.last());
  if (in.is("mov")) return WORDS(a);
  if (in.is("selp")) return WORDS(c & 1 ? a : b);
  if (in.is("setp")) return compare(in, type);
  if (in.is("cvt")) return convert(in, Type(in.last(1)), type);
  // The parser's names for a mov from or to several registers.
  if (const int count = in.operands.size() - 1; in.is("pack") || in.is("unpack")) {
    const int bits = type.bits / count;
    return each_lane([=, packs = in.is("pack")](Warp& warp, int lane) {
      Word whole = packs ? 0 : warp[in[count]][lane];
      for (int i = 0; i < count; ++i) {
        if (packs) whole |= (warp[in[1 + i]][lane] & low_bits(bits)) << bits * i;
        if (!packs) warp[in[i]][lane] = whole >> bits * i;
      }
      if (packs) warp[in[0]][lane] = whole;
    });
  }
  return type.is_float() ? on_floats(in, type) : on_integers(in, type);
}
