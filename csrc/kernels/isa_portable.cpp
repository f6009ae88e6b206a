// Any CPU: the compiler maps 128-bit vectors onto what it has.
#define UMBEL_VECTOR_BYTES 16
#include "kernels/halves.h"
#include "kernels/types.h"

namespace umbel {
namespace {

// 8 sums, 2 weights, an input and a product fit in SSE2's 16 registers.
constexpr int kTileRows = 4, kTileVectors = 2, kIntegerRows = 4;

UMBEL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

UMBEL_INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

UMBEL_INLINE Floats widen_float16(const void* halves) {
  uint16_t lanes[4];
  memcpy(lanes, halves, sizeof lanes);
  const Words bits = {lanes[0], lanes[1], lanes[2], lanes[3]};
  const Words size = (bits & 0x7fff) << 13;
  const Words finite = (Words)((Floats)size * 0x1p112f);
  return (Floats)((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

UMBEL_INLINE Words zip_low(Words a, Words b) { return Words{a[0], b[0], a[1], b[1]}; }

UMBEL_INLINE Words zip_high(Words a, Words b) { return Words{a[2], b[2], a[3], b[3]}; }

inline Words look_up(const void* table, Words indices) {
  uint8_t bytes[16];
  memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = static_cast<const uint8_t*>(table)[byte];
  memcpy(&indices, bytes, sizeof bytes);
  return indices;
}

constexpr int kWeightOffset = 0;

// Products of two bytes within ±127 can be added in pairs in 16 bits.
UMBEL_INLINE Ints add_quads(Words input, Words weights, Ints sum) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const auto even = [](Words bytes) { return (Shorts)((Halves)bytes << 8) >> 8; };
  const auto odd = [](Words bytes) { return (Shorts)bytes >> 8; };
  const Words pairs = (Words)(even(input) * even(weights) + odd(input) * odd(weights));
  return sum + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

}  // namespace
}  // namespace umbel

#include "kernels/table.h"

constexpr umbel::Kernels umbel::kPortable = make_kernels("portable");
