// Rounds a row of inputs to bytes, with a scale for each group, to meet quantised weights.
#pragma once

#include "kernels/quantised_layout.h"

namespace umbel {
namespace {

struct __attribute__((may_alias)) InputGroup {
  int8_t terms[kGroup];
  // An input is term * scale. For short sums it is term * multiple * scale, with one scale for the
  // whole row: the instruction that joins them multiplies by a whole number at no cost.
  float scale;
  Word multiple;   // in each half
  float total;     // of the group's terms times that first factor, for a weight's offset
  Word starts[2];  // of the sum of each part: they take the centre off the codes
};

#ifdef UMBEL_HAS_SHORT_SUMS
constexpr bool kHasShortSums = true;
#else
constexpr bool kHasShortSums = false;
#endif

// How a layout's groups are summed. Layouts that agree in this share their larger tiles.
template <Second Kind, bool Short, bool Centred>
struct Sums {
  static constexpr bool kHasOffset = Kind == Second::kOffset, kCentred = Centred;
  static constexpr int kParts = Kind == Second::kScale ? 2 : 1;  // of a group, with a scale each
  // Each half of a lane sums half of a part's terms in 16 bits, which saves half of the
  // multiplications. It may wrap on the way: 16 terms of 127 * 16 fit, and so do 8 of 127 * 32.
  static constexpr bool kShort = Short;
  // Unsigned bytes fit 16 bits only if each pair of inputs adds up to at most 128.
  static constexpr bool kNarrowPairs = !Short && kHasShortSums;
};

template <class Layout>
using SumsOf =
    Sums<Layout::Scales::kSecond, Layout::Codes::kSmall && kHasShortSums, Layout::kCentre != 0>;

constexpr int kLargestMultiple = 32767;

// The greatest magnitude, or NaN unless all are finite.
template <bool NarrowPairs>
UMBEL_INLINE float peak_of(const float* x, int count) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  Ints top = (Ints)splat(1e-30f);  // compared as bits, where NaN is above infinity
  const auto meet = [&](Floats terms) {
    const Ints size = (Ints)magnitude(terms);
    top = size > top ? size : top;
  };
  for_vectors(count, [&](int i, int n) {
    const Floats terms = load(x + i, n);
    meet(terms);
    if (NarrowPairs) meet(terms + (Floats)((Pairs)terms >> 32));
  });
  return any(top >= 0x7f800000) ? __builtin_nanf("") : max_lanes((Floats)top);
}

// `unit` is the peak of a group with the multiple 1.
template <class Sums, int Centre>
UMBEL_INLINE void quantise_group(const float* x, float unit, InputGroup& group) {
  float peak = peak_of<Sums::kNarrowPairs>(x, kGroup), factor = group.scale = peak / 127;
  if (Sums::kShort) {
    const float units = peak / unit;
    const int multiple = units < kLargestMultiple ? int(units) + 1 : kLargestMultiple;
    peak = multiple * unit, factor = multiple;
    group.scale = unit / 127, group.multiple = multiple * 0x10001;
  }
  const float inverse = 127 / peak;
  Word wholes[kGroup];
  UMBEL_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) store(wholes + i, (Words)nearest(load(x + i) * inverse));
  for (int i = 0; i < kGroup; i++) group.terms[i] = wholes[i];

  using Quad = Word __attribute__((vector_size(16)));
  constexpr int kTerms = kGroup / Sums::kParts;
  for (int part = 0; part < Sums::kParts; part++) {
    Quad sums{};
    for (int i = 0; i < kTerms; i += 4) sums += load<Quad>(wholes + part * kTerms + i);
    const Word low = sums[0] + sums[1], high = sums[2] + sums[3];
    group.starts[part] =
        Sums::kShort ? (-Centre * low & 0xffff) | -Centre * high << 16 : -Centre * (low + high);
    if (Sums::kHasOffset) group.total = static_cast<int32_t>(low + high) * factor;
  }
}

template <class Sums, int Centre>
void quantise_row(const float* row, int width, char* prepared, size_t run_stride) {
  const float unit = Sums::kShort ? peak_of<false>(row, width) / kLargestMultiple : 0;
  for (int g = 0; width > 0; g++, width -= kGroup, row += kGroup) {
    auto* run = reinterpret_cast<InputGroup*>(prepared + g / kRunGroups * run_stride);
    float padded[kGroup];
    if (width < kGroup) memcpy(memset(padded, 0, sizeof padded), row, width * sizeof(float));
    quantise_group<Sums, Centre>(width < kGroup ? padded : row, unit, run[g % kRunGroups]);
  }
}

}  // namespace
}  // namespace umbel
