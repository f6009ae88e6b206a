// 16-bit integers that stand for floats, with a scale for each run of terms.
//
// A run is scaled by its Euclidean length. The product of two lengths bounds their dot product, so
// 32 bits hold the sum, whatever they held on the way. Terms of like size keep about 12 bits.
#pragma once

#include "kernels/halves.h"
#include "kernels/transposing.h"

namespace umbel {
namespace {

constexpr int kRun = 256;
// Rounding adds at most 8 to either length.
constexpr float kInputLength = 32750, kWeightLength = 65500;
static_assert((kInputLength + 8.0) * (kWeightLength + 8.0) < 0x1p31);

struct __attribute__((may_alias, aligned(32))) InputRun {
  int16_t terms[kRun];
  float scale;
};

UMBEL_INLINE float length_of(const float* x, int count, float factor) {
  Floats sums[4] = {};
  const auto add = [&](Floats terms, Floats& sum) { sum = multiply_add(terms, terms, sum); };
  for (; count >= 4 * kLanes; count -= 4 * kLanes, x += 4 * kLanes) {  // a shorter chain
    UMBEL_UNROLL
    for (int v = 0; v < 4; v++) add(load(x + v * kLanes) * factor, sums[v]);
  }
  for_vectors(count, [&](int i, int n) { add(load(x + i, n) * factor, sums[0]); });
  return __builtin_sqrtf(sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])));
}

// The scale that gives `x` the length `wanted`. NaN unless all are finite.
UMBEL_INLINE float scale_for(const float* x, int count, float wanted) {
  const float length = length_of(x, count, 1);
  if (length > 0x1p-40f && length < kInfinity) return length / wanted;
  const float factor = length < 1 ? 0x1p70f : 0x1p-70f;  // the squares left float32's range
  const float scale = length_of(x, count, factor) / wanted / factor;
  return scale < 0x1p-126f ? 0x1p-126f : scale + scale * 0;
}

// Writes whole vectors, with zeros after `count`.
UMBEL_INLINE void round_run(const float* x, int count, float scale, int16_t* terms) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints) / 2)));
  const float inverse = 1 / scale;
  for_vectors(count, [&](int i, int n) {
    const Shorts whole = __builtin_convertvector(nearest(load(x + i, n) * inverse), Shorts);
    memcpy(terms + i, &whole, sizeof whole);
  });
}

inline void fix_row(const float* row, int width, char* prepared, size_t run_stride) {
  for (; width > 0; width -= kRun, row += kRun, prepared += run_stride) {
    auto* run = reinterpret_cast<InputRun*>(prepared);
    run->scale = scale_for(row, least(width, kRun), kInputLength);
    round_run(row, least(width, kRun), run->scale, run->terms);
  }
}

// Returns the scale. It is a power of two, so that only the smallest bfloat16s lose any bits.
UMBEL_INLINE float fix_weights(const uint16_t* weights, int count, int16_t* terms) {
  float run[kRun];
  int top = 0;
  for (int i = 0; i < count; i++) {
    run[i] = from_bfloat16(weights[i]);
    top = greatest(top, weights[i] & 0x7fff);
  }
  const float by_peak = from_bfloat16(top) / 32767,
              by_length = scale_for(run, count, kWeightLength);
  const float needed = by_peak > by_length ? by_peak : by_length;
  const Word power = (load<Word>(&needed) + 0x7fffff) & 0x7f800000;
  const float scale = needed == needed ? load<float>(&power) : needed;
  round_run(run, count, scale, terms);
  return scale;
}

// For each run, a column has a word with the scale, and then the terms in pairs.
inline void fix_columns(const SourceRows& rows, int width, Word* words) {
  for (int first = 0; first < width; first += kRun, words += (1 + kRun / 2) * kLanes) {
    const int count = least(width - first, kRun);
    int16_t terms[kLanes][kRun];
    for (int lane = 0; lane < kLanes; lane++) {
      const auto* weights = reinterpret_cast<const uint16_t*>(rows.data + lane * rows.bytes);
      const float scale = fix_weights(weights + first, count, terms[lane]);
      words[lane] = load<Word>(&scale);
    }
    const Stretch<sizeof terms[0]> pairs({reinterpret_cast<char*>(terms), sizeof terms[0]}, 0);
    for (int i = 0; i < count; i += 2) store(words + (1 + i / 2) * kLanes, pairs[2 * i]);
  }
}

inline void unfix_column(const Word* words, int lane, int width, float* weights) {
  for (words += lane; width > 0; width -= kRun, weights += kRun, words += (1 + kRun / 2) * kLanes) {
    for (int i = 0; i < least(width, kRun); i++) {
      const int16_t term = words[(1 + i / 2) * kLanes] >> i % 2 * 16;
      weights[i] = term * load<float>(words);
    }
  }
}

}  // namespace
}  // namespace umbel
