// Quantises float32 weights to int8 or int4. Each lane works on a group of its own column.
#pragma once

#include "kernels/quantised_layout.h"
#include "kernels/transposing.h"

namespace umbel {
namespace {

using Group = Floats[kGroup];

UMBEL_INLINE Words nearest_bfloat16(Floats x) {
  return ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16;
}

UMBEL_INLINE Words low_bytes(const Ints (&four)[4]) {
  Words bytes{};
  UMBEL_UNROLL
  for (int b = 0; b < 4; b++) bytes |= ((Words)four[b] & 255) << 8 * b;
  return bytes;
}

// Each of these fills a group's codes and returns its scale, in bfloat16. `peak` is the weight of
// greatest magnitude.

UMBEL_INLINE Words to_bytes(const Group& weights, Floats peak, Quads& quads) {
  Words scale = nearest_bfloat16(magnitude(peak) / 127.f);
  scale -= (Words)(low_bfloat16(scale) * 127.49f < magnitude(peak));  // 1 more, if it fell short
  const Floats inverse = 1.f / low_bfloat16(scale);
  for (int j = 0; j < kQuads; j++) {
    Ints codes[4];
    for (int b = 0; b < 4; b++) codes[b] = nearest(weights[4 * j + b] * inverse);
    quads[j] = low_bytes(codes) ^ kWeightOffset * kEachByte;
  }
  return scale;
}

// For each signed byte, the number of the nearest level, by bisection.
UMBEL_INLINE Words nearest_levels(Words values) {
  struct Midpoints {
    int8_t below[16];
    constexpr Midpoints() : below() {
      for (int i = 1; i < 16; i++) below[i] = (kLevels[i - 1] + kLevels[i] + 256) / 2 - 128;
    }
  };
  static constexpr Midpoints kMidpoints;
  using Bytes = int8_t __attribute__((vector_size(sizeof(Words))));
  Words level{};
  UMBEL_UNROLL
  for (Word step = 8 * kEachByte; step >= kEachByte; step /= 2) {
    level |= step & (Words)((Bytes)values > (Bytes)look_up(kMidpoints.below, level | step));
  }
  return level;
}

// Tries a few scales, fits each to the levels that it picks, and keeps the closest.
UMBEL_INLINE Words to_levels(const Group& weights, Floats peak, Quads& quads) {
  constexpr float kStretches[] = {1.f, 0.96f, 1.04f, 0.92f, 1.08f};
  Floats best_fit = splat(-1), best_scale{};
  for (float stretch : kStretches) {
    const Floats inverse = stretch * kLevels[0] / peak;
    // Three short loops, since one would be a long chain.
    Quads picked;
    for (int j = 0; j < kQuads; j++) {
      Ints wholes[4];
      for (int b = 0; b < 4; b++) {
        const Ints whole = nearest(weights[4 * j + b] * inverse), most = Ints{} + 127;
        wholes[b] = whole < most ? whole : most;
        wholes[b] = wholes[b] > -most ? wholes[b] : -most;
      }
      picked[j] = low_bytes(wholes);
    }
    for (Words& quad : picked) quad = nearest_levels(quad);
    Floats products[4] = {}, squares[4] = {};
    for (int j = 0; j < kQuads; j++) {
      const Words levels = look_up(kLevels, picked[j]);
      for (int b = 0; b < 4; b++) {
        const Floats level = to_floats(signed_byte(levels, b));
        products[b] += weights[4 * j + b] * inverse * level;
        squares[b] = multiply_add(level, level, squares[b]);
      }
    }
    const Floats product = (products[0] + products[1] + products[2] + products[3]) / stretch;
    const Floats square = squares[0] + squares[1] + squares[2] + squares[3];
    const Floats fit = product * product / square;
    const Ints is_best = fit > best_fit;
    best_fit = select(is_best, fit, best_fit);
    best_scale = select(is_best, product / square / float{kLevels[0]} * peak, best_scale);
    for (int j = 0; j < kQuads; j++) quads[j] = is_best ? picked[j] : quads[j];
  }
  return nearest_bfloat16(best_scale);
}

template <class Layout, Words (&Fit)(const Group&, Floats, Quads&)>
void quantise(const SourceRows& rows, int width, Word* run) {
  for (int first = 0; first < width; run += Layout::run_words(kRunGroups) * kLanes) {
    const int groups = least((width - first + kGroup - 1) / kGroup, kRunGroups);
    Words scales[kRunGroups / 2] = {};
    for (int g = 0; g < groups; g++, first += kGroup) {
      const Stretch<kGroup * sizeof(float)> stretch(rows, first * sizeof(float));
      Group weights;
      Floats peak{};
      Ints top{};  // compared as bits, where NaN is above infinity
      for (int i = 0; i < kGroup; i++) {
        weights[i] = (Floats)stretch[i * sizeof(float)];
        const Ints size = (Ints)magnitude(weights[i]);
        peak = select(size > top, weights[i], peak);
        top = size > top ? size : top;
      }
      Quads quads = {};
      const Words scale = Fit(weights, peak, quads), nan = Words{} + 0x7fc0;
      const Words finite = magnitude(peak) > 1e-30f ? scale : Words{};
      scales[g / 2] |= (top < 0x7f800000 ? finite : nan) << g % 2 * 16;
      Layout::Codes::put(quads, run + Layout::group_at(g, groups));
    }
    memcpy(run, scales, Layout::Scales::words(groups) * sizeof(Words));
  }
}

}  // namespace
}  // namespace umbel
