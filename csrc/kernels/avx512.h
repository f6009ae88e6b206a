// What the AVX-512 builds share. Each says which extensions it may use.
#pragma once

#include <cstring>

#ifdef UMBEL_EMULATE_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _mm512_madd_epi16  // SIMDe 0.7 gives the alias four parameters
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#else
// GCC 12 warns of its own intrinsics' undefined operands.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define UMBEL_VECTOR_BYTES 64
#ifndef UMBEL_HAS_BFLOAT16_DOT
#define UMBEL_HAS_PAIR_DOT
#endif
#include "kernels/halves.h"
#include "kernels/types.h"

namespace umbel {
namespace {

// 24 sums, 4 weights, an input and the bfloat16 mask take 30 of the 32 registers.
constexpr int kTileRows = 6, kTileVectors = 4, kIntegerRows = 6;

UMBEL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

UMBEL_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

UMBEL_INLINE Floats widen_float16(const void* halves) {
#ifdef UMBEL_EMULATE_AVX512  // SIMDe lacks the instruction
  Floats wide;
  for (int i = 0; i < 16; i++) wide[i] = _cvtsh_ss(static_cast<const uint16_t*>(halves)[i]);
  return wide;
#else
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(halves)));
#endif
}

UMBEL_INLINE Words zip_low(Words a, Words b) {
  return (Words)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b);
}

UMBEL_INLINE Words zip_high(Words a, Words b) {
  return (Words)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b);
}

UMBEL_INLINE Words look_up(const void* table, Words indices) {
  const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i*>(table));
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytes), (__m512i)indices);
}

constexpr int kWeightOffset = 128;

#ifdef UMBEL_HAS_VNNI
UMBEL_INLINE Ints add_pairs(Words a, Words b, Ints sum) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

UMBEL_INLINE Ints add_quads(Words input, Words weights, Ints sum) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)input);
}
#else
#define UMBEL_HAS_SHORT_SUMS

// Without this the compiler regroups the sums, and spills the products.
UMBEL_INLINE Ints in_order(__m512i added) {
  Ints sum = (Ints)added;
#ifndef UMBEL_EMULATE_AVX512
  asm("" : "+v"(sum));
#endif
  return sum;
}

UMBEL_INLINE Ints add_pairs(Words a, Words b, Ints sum) {
  return in_order(_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b)));
}

UMBEL_INLINE Ints pair_products(Words input, Words weights) {
  return (Ints)_mm512_maddubs_epi16((__m512i)weights, (__m512i)input);
}

UMBEL_INLINE Ints add_shorts(Ints pairs, Ints sum) {
  return in_order(_mm512_add_epi16((__m512i)sum, (__m512i)pairs));
}

UMBEL_INLINE Ints join_shorts(Ints pairs, Words factors) {
  return (Ints)_mm512_madd_epi16((__m512i)pairs, (__m512i)factors);
}

UMBEL_INLINE Ints add_quads(Words input, Words weights, Ints sum) {
  return add_pairs((Words)pair_products(input, weights), Words{} + 0x10001, sum);
}
#endif

#ifdef UMBEL_HAS_BFLOAT16_DOT
UMBEL_INLINE Floats dot_add(Words a, Words b, Floats c) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

UMBEL_INLINE auto narrow_bfloat16(Floats values) {
#ifdef UMBEL_EMULATE_AVX512  // SIMDe lacks the instruction
  struct {
    uint16_t lanes[16];
  } halves;
  for (int i = 0; i < 16; i++) halves.lanes[i] = to_bfloat16(values[i]);
  return halves;
#else
  return _mm512_cvtneps_pbh(values);
#endif
}
#endif

}  // namespace
}  // namespace umbel
