// What the Arm builds share.
#pragma once

#include <arm_neon.h>

#define UMBEL_VECTOR_BYTES 16
#include "kernels/types.h"

namespace umbel {
namespace {

// 20 sums, 4 weights, the inputs and the bfloat16 mask fit the 32 registers.
constexpr int kTileRows = 5, kTileVectors = 4, kIntegerRows = 4;

UMBEL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

UMBEL_INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }

UMBEL_INLINE Floats widen_float16(const void* halves) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(halves))));
}

UMBEL_INLINE Words zip_low(Words a, Words b) { return vzip1q_u32(a, b); }

UMBEL_INLINE Words zip_high(Words a, Words b) { return vzip2q_u32(a, b); }

UMBEL_INLINE Words look_up(const void* table, Words indices) {
  return (Words)vqtbl1q_u8(vld1q_u8(static_cast<const uint8_t*>(table)), (uint8x16_t)indices);
}

#ifdef UMBEL_HAS_NEON_DOT
UMBEL_INLINE Ints add_quads(Words input, Words weights, Ints sum) {
  return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)input);
}
#else
// Products of two bytes within ±127 can be added in pairs in 16 bits.
UMBEL_INLINE Ints add_quads(Words input, Words weights, Ints sum) {
  const int8x16_t a = (int8x16_t)input, b = (int8x16_t)weights;
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
  return vpadalq_s16(sum, vpaddq_s16(low, high));
}
#endif

#ifdef UMBEL_HAS_BYTE_SQUARES
UMBEL_INLINE Words join_rows(const int8_t* first, const int8_t* second) {
  return (Words)vcombine_s8(vld1_s8(first), vld1_s8(second));
}

UMBEL_INLINE Ints add_square(Words rows, Words columns, Ints square) {
  return vmmlaq_s32(square, (int8x16_t)rows, (int8x16_t)columns);
}

UMBEL_INLINE Ints row_of(const Ints (&squares)[2], int row) {
  const int64x2_t left = (int64x2_t)squares[0], right = (int64x2_t)squares[1];
  return (Ints)(row == 0 ? vzip1q_s64(left, right) : vzip2q_s64(left, right));
}
#endif

#ifdef UMBEL_HAS_BFLOAT16_DOT
UMBEL_INLINE Floats dot_add(Words a, Words b, Floats c) {
  return vbfdotq_f32(c, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}

UMBEL_INLINE auto narrow_bfloat16(Floats values) { return vcvt_bf16_f32(values); }
#endif

constexpr int kWeightOffset = 0;

}  // namespace
}  // namespace umbel
