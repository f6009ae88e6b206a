// AVX2, with FMA and F16C.
#include <immintrin.h>

#define UMBEL_VECTOR_BYTES 32
#define UMBEL_HAS_PAIR_DOT
#define UMBEL_HAS_SHORT_SUMS
#define UMBEL_HAS_ADD_PRODUCT
#include "kernels/types.h"

namespace umbel {
namespace {

// 12 sums, 2 weights, an input and the bfloat16 mask are all 16 registers.
constexpr int kTileRows = 6, kTileVectors = 2, kIntegerRows = 6;

UMBEL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// In place. Left to itself, the compiler moves a tile's sums about and spills one.
UMBEL_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

UMBEL_INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }

UMBEL_INLINE Floats widen_float16(const void* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(halves)));
}

UMBEL_INLINE Words zip_low(Words a, Words b) {
  return (Words)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
}

UMBEL_INLINE Words zip_high(Words a, Words b) {
  return (Words)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
}

UMBEL_INLINE Words look_up(const void* table, Words indices) {
  const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i*>(table));
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), (__m256i)indices);
}

UMBEL_INLINE Ints add_pairs(Words a, Words b, Ints sum) {
  // Left to itself, the compiler regroups the sums and spills the products.
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}

constexpr int kWeightOffset = 128;

UMBEL_INLINE Ints pair_products(Words input, Words weights) {
  return (Ints)_mm256_maddubs_epi16((__m256i)weights, (__m256i)input);
}

UMBEL_INLINE Ints add_shorts(Ints pairs, Ints sum) {
  asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(pairs));
  return sum;
}

UMBEL_INLINE Ints join_shorts(Ints pairs, Words factors) {
  return (Ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)factors);
}

UMBEL_INLINE Ints add_quads(Words input, Words weights, Ints sum) {
  return add_pairs((Words)pair_products(input, weights), Words{} + 0x10001, sum);
}

}  // namespace
}  // namespace umbel

#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAvx2 = make_kernels("avx2");
