// The vector types of an instruction set that has defined UMBEL_VECTOR_BYTES.
//
// Before it includes table.h, an instruction set also defines:
//   kTileRows, kTileVectors  the shape of a tile of sums that fits its registers
//   multiply_add(a, b, c)     a * b + c
//   any(mask)                 whether a lane is set
//   widen_float16(halves)     a vector's worth of them
//   look_up(table, indices)   for each byte, one of 16 bytes
//   IntegerDot                see integer_tile.h
#pragma once

#include "kernels/kernels.h"

#define UMBEL_INLINE inline __attribute__((always_inline))
#define UMBEL_UNROLL _Pragma("GCC unroll 16")

namespace umbel {
namespace {

using Floats = float __attribute__((vector_size(UMBEL_VECTOR_BYTES)));
using Words = Word __attribute__((vector_size(UMBEL_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(UMBEL_VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(UMBEL_VECTOR_BYTES)));

// With no dot product of bytes, pairs of 16 bits are as quick, and the inputs keep more digits.
template <Ints (*add_pairs)(Words, Words, Ints)>
struct PairDot {
  using Term = int16_t;
  static constexpr int kWeightOffset = 128;
  static UMBEL_INLINE Words weights(Words bytes, int part) {
    return (Words)(part == 0 ? (Halves)bytes & 0xff : (Halves)bytes >> 8);
  }
  static UMBEL_INLINE Ints accumulate(Words input, Words weights, Ints sum) {
    return add_pairs(input, weights, sum);
  }
};

template <Ints (*add_quads)(Words, Words, Ints), int WeightOffset>
struct QuadDot {
  using Term = int8_t;
  static constexpr int kWeightOffset = WeightOffset;
  static UMBEL_INLINE Words weights(Words bytes, int) { return bytes; }
  static UMBEL_INLINE Ints accumulate(Words input, Words weights, Ints sum) {
    return add_quads(input, weights, sum);
  }
};

}  // namespace
}  // namespace umbel
