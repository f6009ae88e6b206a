#include "quantise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/halves.h"

namespace umbel {
namespace {

// Adding 1.5 * 2^23 rounds to an integer, in the low bits.
int nearest_integer(float value) {
  const float shifted = value + 12582912.f;
  int32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  return bits - 0x4b400000;
}

// The weight of greatest magnitude. NaN if any is not finite.
float peak_of(const float* weights) {
  int32_t bits[kGroup], top = 0;
  memcpy(bits, weights, sizeof bits);
  for (int32_t& each : bits) top = std::max(top, each &= 0x7fffffff);
  return top >= 0x7f800000 ? NAN : weights[std::find(bits, bits + kGroup, top) - bits];
}

// Each of these fills a group's codes and returns its scale.

uint16_t to_bytes(const float* weights, float peak, uint8_t* codes) {
  uint16_t scale = to_bfloat16(std::abs(peak) / 127);
  scale += from_bfloat16(scale) * 127.49f < std::abs(peak);  // it was rounded too far down
  const float inverse = 1 / from_bfloat16(scale);
  for (int i = 0; i < kGroup; i++) codes[i] = nearest_integer(weights[i] * inverse);
  return scale;
}

constexpr int kReach = 160;  // of a weight over its scale

constexpr auto kNearestLevel = [] {
  std::array<uint8_t, 2 * kReach + 1> nearest{};
  for (int value = -kReach, level = 0; value <= kReach; value++) {
    level += level < 15 && 2 * value > kLevels[level] + kLevels[level + 1];
    nearest[value + kReach] = level;
  }
  return nearest;
}();

// Tries a few scales, fits each to the levels that it picks, and keeps the closest.
uint16_t to_levels(const float* weights, float peak, uint8_t* codes) {
  float best_fit = -1, best_scale = 0;
  for (float stretch : {1.f, 0.96f, 1.04f, 0.92f, 1.08f}) {
    const float inverse = stretch * kLevels[0] / peak;
    uint8_t picked[kGroup];
    float products[4] = {};
    int squares = 0;
    for (int i = 0; i < kGroup; i++) {
      const float scaled = weights[i] * inverse;
      picked[i] = kNearestLevel[nearest_integer(scaled) + kReach];
      products[i % 4] += scaled * kLevels[picked[i]];
      squares += kLevels[picked[i]] * kLevels[picked[i]];
    }
    const float product = (products[0] + products[1] + products[2] + products[3]) / stretch;
    if (const float fit = product * product / squares; fit > best_fit) {
      best_fit = fit;
      best_scale = product / squares / kLevels[0] * peak;
      std::copy_n(picked, kGroup, codes);
    }
  }
  return to_bfloat16(best_scale);
}

}  // namespace

void QuantisedColumn::write(const float* weights, int count) const {
  Word* to = words;
  for (int first = 0; first < count; first += 2 * kGroup) {
    float padded[2 * kGroup] = {};
    std::copy_n(weights + first, std::min(count - first, 2 * kGroup), padded);
    uint8_t codes[2 * kGroup] = {};
    Word scales = 0;
    for (int half = 0; half < 2; half++) {
      const float* group = padded + half * kGroup;
      const float peak = peak_of(group);
      Word scale = std::isnan(peak) ? to_bfloat16(peak) : 0;
      if (std::abs(peak) > 1e-30f) {
        scale = (bits == 8 ? to_bytes : to_levels)(group, peak, codes + half * kGroup);
      }
      scales |= scale << 16 * half;
    }
    *to = scales;
    to += stride;
    for (int i = 0; i < 2 * kGroup; i += 32 / bits, to += stride) {
      Word word, upper = 0;
      memcpy(&word, codes + i, sizeof word);
      if (bits == 4) memcpy(&upper, codes + i + 4, sizeof upper);
      *to = bits == 4 ? word | upper << 4 : word ^ weight_offset * 0x01010101u;
    }
  }
}

void QuantisedColumn::read(float* weights, int count) const {
  for (int i = 0; i < count; i++) {
    const Word* step = words + i / (2 * kGroup) * (1 + 2 * bits) * stride;
    const int term = i % (2 * kGroup);
    const uint8_t byte = step[(1 + term * bits / 32) * stride] >> term % 4 * 8;
    const int8_t value = bits == 4 ? kLevels[byte >> (term & 4) & 15] : byte ^ weight_offset;
    weights[i] = value * from_bfloat16(*step >> term / kGroup * 16);
  }
}

}  // namespace umbel
