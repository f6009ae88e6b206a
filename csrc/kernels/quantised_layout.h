// The one layout of quantised weights, for a vector of columns. It holds Umbel's own types and
// GGML's exactly, each in its own size.
//
// A column is cut into runs of eight groups. A run is some words of scales, and then the groups'
// codes. A weight is scale * (code - centre), or scale * code + offset.
#pragma once

#include "kernels/vector.h"

namespace umbel {
namespace {

constexpr int kRunGroups = 8, kQuads = kGroup / 4;
constexpr Word kEachByte = 0x01010101;

// Quad j of a group has the codes of the terms 4j to 4j + 3, a byte for each.
using Quads = Words[kQuads];

// A group is a word for each bit. Under 8 bits, a word has the low four bits of two quads, and the
// last words have the rest.
template <int Bits>
struct Codes {
  static constexpr int kWords = Bits, kHigh = Bits - 4;
  static constexpr bool kSmall = Bits < 8;  // within 16 of the centre, or 32 with 6 bits

  static UMBEL_INLINE Words quad(const Word* group, int j) {
    if (Bits == 8) return load<Words>(group + j * kLanes);
    const Words low = load<Words>(group + j / 2 * kLanes) >> j % 2 * 4 & 15 * kEachByte;
    if (Bits == 4) return low;
    const Words high = load<Words>(group + (4 + j * kHigh / 8) * kLanes);
    const int at = j * kHigh % 8;
    return low | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & ((1 << Bits) - 16) * kEachByte);
  }

  static UMBEL_INLINE void put(const Quads& quads, Word* group) {
    Words words[Bits] = {};
    UMBEL_UNROLL
    for (int j = 0; j < kQuads; j++) {
      if constexpr (Bits == 8) {
        words[j] = quads[j];
      } else {
        words[j / 2] |= (quads[j] & 15 * kEachByte) << j % 2 * 4;
        if (kHigh) words[4 + j * kHigh / 8] |= (quads[j] >> 4 & 3 * kEachByte) << j * kHigh % 8;
      }
    }
    memcpy(group, words, sizeof words);
  }
};

// Four bits that choose one of 16 levels, which has `Centre` added.
template <const int8_t (&Table)[16], int Centre, bool Small>
struct Levels : Codes<4> {
  static constexpr bool kSmall = Small;

  static UMBEL_INLINE Words quad(const Word* group, int j) {
    struct Shifted {
      uint8_t bytes[16];
      constexpr Shifted() : bytes() {
        for (int i = 0; i < 16; i++) bytes[i] = Table[i] + Centre;
      }
    };
    static constexpr Shifted kShifted;
    return look_up(kShifted.bytes, Codes::quad(group, j));
  }
};

// What a run's scales are widened to. For each group: its scale, and then its offset or the scale
// of its second half.
using Factors = Floats[kRunGroups][2];
enum class Second { kNothing, kOffset, kScale };

// These widen the low bits of each word.

UMBEL_INLINE Floats low_bfloat16(Words words) { return (Floats)(words << 16); }

UMBEL_INLINE Floats low_float16(Words words) {
  const HalfVector halves = low_halves(words);
  return widen_float16(&halves);
}

// 2 ^ (byte - 128). The two least are subnormal.
UMBEL_INLINE Floats low_exponent(Words words) {
  const Words byte = words & 255;
  return (Floats)(byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23);
}

// A scale of `Bits` for each group.
template <int Bits, Floats (&Widen)(Words)>
struct FlatScales {
  static constexpr Second kSecond = Second::kNothing;
  static constexpr int kInWord = 32 / Bits;
  static constexpr int words(int groups) { return (groups + kInWord - 1) / kInWord; }

  static UMBEL_INLINE void widen(const Word* run, int groups, Factors& factors) {
    UMBEL_UNROLL
    for (int g = 0; g < kRunGroups; g++) {
      if (g == groups) break;
      factors[g][0] = Widen(load<Words>(run + g / kInWord * kLanes) >> g % kInWord * Bits);
    }
  }
};

// A word for each group: a scale and an offset, in float16.
struct FlatOffsets {
  static constexpr Second kSecond = Second::kOffset;
  static constexpr int words(int groups) { return groups; }

  static UMBEL_INLINE void widen(const Word* run, int groups, Factors& factors) {
    for (int g = 0; g < groups; g++) {
      const Words both = load<Words>(run + g * kLanes);
      factors[g][0] = low_float16(both), factors[g][1] = low_float16(both >> 16);
    }
  }
};

// As in Q4_K: two float16s for the run, which multiply 6-bit scales and 6-bit negated offsets.
struct NestedOffsets {
  static constexpr Second kSecond = Second::kOffset;
  static constexpr int words(int) { return 4; }

  static UMBEL_INLINE void widen(const Word* run, int, Factors& factors) {
    UMBEL_UNROLL
    for (int which = 0; which < 2; which++) {
      const Floats unit = low_float16(load<Words>(run) >> 16 * which);
      // The first four groups have a byte each. The others have its top two bits, over a nibble.
      const Words first = load<Words>(run + (1 + which) * kLanes);
      const Words nibbles = load<Words>(run + 3 * kLanes) >> 4 * which & 15 * kEachByte;
      const Words last = (first >> 2 & 48 * kEachByte) | nibbles;
      UMBEL_UNROLL
      for (int g = 0; g < kRunGroups; g++) {
        const Words count = (g < 4 ? first : last) >> g % 4 * 8 & 63;
        factors[g][which] = to_floats((Ints)count) * (which ? -unit : unit);
      }
    }
  }
};

// As in Q6_K: a signed byte for each half of a group, and then the float16 that they multiply.
struct NestedScales {
  static constexpr Second kSecond = Second::kScale;
  static constexpr int words(int) { return 5; }

  static UMBEL_INLINE void widen(const Word* run, int, Factors& factors) {
    const Floats unit = low_float16(load<Words>(run + 4 * kLanes));
    UMBEL_UNROLL
    for (int half = 0; half < 2 * kRunGroups; half++) {
      const Words bytes = load<Words>(run + half / 4 * kLanes);
      factors[half / 2][half % 2] = to_floats(signed_byte(bytes, half % 4)) * unit;
    }
  }
};

// `Centre` is the middle of the codes, where 16-bit sums need it even with an offset.
template <class CodesOf, class ScalesOf, int Centre>
struct Layout {
  using Codes = CodesOf;
  using Scales = ScalesOf;
  static constexpr int kCentre = Centre, kTerms = kGroup;
  static constexpr int run_words(int groups) {
    return groups ? Scales::words(groups) + groups * Codes::kWords : 0;
  }
  static constexpr size_t words(size_t groups) {
    return groups / kRunGroups * run_words(kRunGroups) + run_words(groups % kRunGroups);
  }
  // Where a group's codes start, in a run of `groups`.
  static constexpr size_t group_at(int group, int groups) {
    return (Scales::words(groups) + group * Codes::kWords) * kLanes;
  }

  static void unpack(const Word* run, int lane, int width, float* weights) {
    for (; width > 0; run += run_words(kRunGroups) * kLanes) {
      const int groups = least((width + kGroup - 1) / kGroup, kRunGroups);
      Factors factors;
      Scales::widen(run, groups, factors);
      for (int g = 0; g < groups; g++, width -= kGroup) {
        Word quads[kQuads];
        for (int j = 0; j < kQuads; j++) quads[j] = Codes::quad(run + group_at(g, groups), j)[lane];
        for (int i = 0; i < least(width, kGroup); i++) {
          const uint8_t code = quads[i / 4] >> i % 4 * 8;
          const float scale = factors[g][Scales::kSecond == Second::kScale && i >= 16][lane];
          *weights++ = Scales::kSecond == Second::kOffset ? scale * code + factors[g][1][lane]
                                                          : scale * int8_t(code - Centre);
        }
      }
    }
  }
};

// Twice the values of a 4-bit float.
constexpr int8_t kFloat4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

using Int8 = Layout<Codes<8>, FlatScales<16, low_bfloat16>, kWeightOffset>;
using Int4 =
    Layout<Levels<kLevels, kWeightOffset, false>, FlatScales<16, low_bfloat16>, kWeightOffset>;
using Q4_0 = Layout<Codes<4>, FlatScales<16, low_float16>, 8>;
using Q5_0 = Layout<Codes<5>, FlatScales<16, low_float16>, 16>;
using Q5_1 = Layout<Codes<5>, FlatOffsets, 16>;
using Q8_0 = Layout<Codes<8>, FlatScales<16, low_float16>, kWeightOffset>;
using Mxfp4 = Layout<Levels<kFloat4, 16, true>, FlatScales<8, low_exponent>, 16>;
using Q4_K = Layout<Codes<4>, NestedOffsets, 0>;
using Q5_K = Layout<Codes<5>, NestedOffsets, 16>;
using Q6_K = Layout<Codes<6>, NestedScales, 32>;

}  // namespace
}  // namespace umbel
