// The vector types of an instruction set that has defined UMBEL_VECTOR_BYTES.
//
// Before it includes table.h, an instruction set also defines:
//   kTileRows, kTileVectors  the shape of a tile of sums that fits its registers
//   kIntegerRows              the rows of a tile of quantised weights
//   multiply_add(a, b, c)     a * b + c
//   any(mask)                 whether a lane is set
//   widen_float16(halves)     a vector's worth of them
//   look_up(table, indices)   for each byte, one of 16 bytes
//   zip_low(a, b), zip_high   in each 16 bytes, the first or last two words of both, in turn
//   add_quads(a, b, c)        c + the dot products of four signed bytes of a and four of b
//   kWeightOffset             128 if the bytes of b are unsigned, else 0
// With UMBEL_HAS_SHORT_SUMS, add_quads needs each pair of products to fit 16 bits, and its steps
// are defined too: pair_products(a, b), add_shorts(a, b), and join_shorts(a, factors).
// With UMBEL_HAS_PAIR_DOT, it defines add_pairs(a, b, c) too, for two signed 16-bit integers.
// With UMBEL_HAS_BFLOAT16_DOT, dot_add(a, b, c) does so for bfloat16s, from narrow_bfloat16(a).
// With UMBEL_HAS_BYTE_SQUARES, add_square(a, b, c) adds the 2 x 2 products of eight bytes in two
// rows, from join_rows, and in two columns. row_of(two squares, row) takes them apart.
// With UMBEL_HAS_ADD_PRODUCT, add_product(a, b, c) is the multiply_add for the sums of a tile.
#pragma once

#include "kernels/kernels.h"

#define UMBEL_INLINE inline __attribute__((always_inline))
#define UMBEL_APART __attribute__((noinline))  // a loop that needs every register
// Builds for emulators define it as nothing, since unrolled tiles take them minutes to compile.
#ifndef UMBEL_UNROLL
#define UMBEL_UNROLL _Pragma("GCC unroll 16")
#endif

namespace umbel {
namespace {

using Floats = float __attribute__((vector_size(UMBEL_VECTOR_BYTES)));
using Words = Word __attribute__((vector_size(UMBEL_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(UMBEL_VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(UMBEL_VECTOR_BYTES)));

}  // namespace
}  // namespace umbel
