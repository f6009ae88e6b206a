// Conversions between float32 and the 16-bit types.
#pragma once

#include <cstdint>
#include <cstring>

namespace umbel {

// Rounds to nearest, ties to even.
static inline uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return value == value ? rounded >> 16 : 0x7fc0;
}

static inline float from_bfloat16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Leaves the word's other half alone, which another thread may be writing.
static inline void put_half(uint32_t& word, int half, uint16_t value) {
  memcpy(reinterpret_cast<char*>(&word) + half * sizeof value, &value, sizeof value);
}

static inline float from_float16(uint16_t half) {
  const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
  const uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  float value;
  memcpy(&value, &bits, sizeof value);
  if (exponent == 0) value = fraction * 0x1p-24f;
  return half >> 15 ? -value : value;
}

}  // namespace umbel
