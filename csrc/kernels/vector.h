// Arithmetic on the vectors that the including instruction set has defined.
#pragma once

#include <cstring>

#include "kernels/types.h"

namespace umbel {
namespace {

constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr float kInfinity = __builtin_inff();

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int greatest(int a, int b) { return a > b ? a : b; }

UMBEL_INLINE Floats splat(float value) { return value - Floats{}; }

template <class Vector = Floats>
UMBEL_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

UMBEL_INLINE void store(float* to, Floats vector) { memcpy(to, &vector, sizeof vector); }

UMBEL_INLINE void store(Word* to, Words vector) { memcpy(to, &vector, sizeof vector); }

// `count` lanes from memory, and `fill` in the rest.
UMBEL_INLINE Floats load(const float* from, int count, float fill = 0) {
  if (count == kLanes) return load(from);
  Floats vector = splat(fill);
  memcpy(&vector, from, count * sizeof(float));
  return vector;
}

UMBEL_INLINE void store(float* to, Floats vector, int count) {
  memcpy(to, &vector, count * sizeof(float));
}

template <class T>
UMBEL_INLINE void prefetch_to_write(const T* first, size_t count) {
  for (size_t i = 0; i < count; i += kLine / sizeof(T)) __builtin_prefetch(first + i, 1);
}

// Calls visit(offset, count) for each vector of a row. Only the last can be short.
template <class Visit>
UMBEL_INLINE void for_vectors(int width, Visit visit) {
  int offset = 0;
  for (; offset + kLanes <= width; offset += kLanes) visit(offset, kLanes);
  if (offset < width) visit(offset, width - offset);
}

UMBEL_INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }

UMBEL_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// `b` where either is NaN.
UMBEL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// For |x| < 2^22. Adding 1.5 * 2^23 rounds to an integer, in the low bits.
UMBEL_INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + 12582912.f) - 0x4b400000); }

UMBEL_INLINE Floats to_floats(Ints wholes) { return __builtin_convertvector(wholes, Floats); }

UMBEL_INLINE Ints signed_byte(Words words, int byte) {
  return (Ints)(words << (24 - 8 * byte)) >> 24;
}

using HalfVector = uint16_t __attribute__((vector_size(sizeof(Words) / 2)));

UMBEL_INLINE HalfVector low_halves(Words words) {
  return __builtin_convertvector(words, HalfVector);
}

UMBEL_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[kMaxLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

template <class Combine>
UMBEL_INLINE float fold_lanes(Floats vector, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  memcpy(quads, &vector, sizeof quads);
  Quad all = quads[0];
  for (int i = 1; i < kLanes / 4; i++) all = combine(quads[i], all);
  all = combine(all, Quad{all[2], all[3], all[0], all[1]});
  return combine(all[0], all[1]);
}

UMBEL_INLINE float sum_lanes(Floats vector) {
  return fold_lanes(vector, [](auto a, auto b) { return a + b; });
}

UMBEL_INLINE float max_lanes(Floats vector) {
  return fold_lanes(vector, [](auto a, auto b) { return a > b ? a : b; });
}

// Relative error under 3e-7 for x <= 88. Exactly 1 at 0, and 0 below -87. NaN stays NaN.
UMBEL_INLINE Floats exponential(Floats x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 leaves the integer n in the low bits.
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(12582912.f));
  const Floats n = shifted - 12582912.f;
  Floats r = multiply_add(n, splat(-0.693359375f), x);  // ln 2 in two parts; this one is exact
  r = multiply_add(n, splat(2.12194440e-4f), r);
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat(1.f / 720);
  UMBEL_UNROLL
  for (float coefficient : kTaylor) series = multiply_add(series, r, splat(coefficient));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return select(x < -87.f, Floats{}, series * power);
}

}  // namespace
}  // namespace umbel
