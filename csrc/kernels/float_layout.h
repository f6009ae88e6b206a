// Floating-point weights to and from the words that kernels.h describes.
#pragma once

#include "kernels/halves.h"
#include "kernels/transposing.h"

namespace umbel {
namespace {

void pack_words(const SourceRows& rows, int, Word* words) {
  for_words(rows, [&](size_t i, Words each) { memcpy(words + i * kLanes, &each, sizeof each); });
}

void pack_float16(const SourceRows& rows, int, Word* words) {
  for_words(rows, [&](size_t i, Words each) {
    const HalfVector terms[2] = {low_halves(each), low_halves(each >> 16)};
    memcpy(words + i * kLanes, terms, sizeof terms);
  });
}

void unpack_float32(const Word* words, int lane, int width, float* weights) {
  for (int i = 0; i < width; i++) weights[i] = load<float>(words + i * kLanes + lane);
}

inline void unpack_bfloat16(const Word* words, int lane, int width, float* weights) {
  for (int i = 0; i < width; i++)
    weights[i] = from_bfloat16(words[i / 2 * kLanes + lane] >> i % 2 * 16);
}

void unpack_float16(const Word* words, int lane, int width, float* weights) {
  for (int i = 0; i < width; i++) weights[i] = widen_float16(words + i * kLanes / 2)[lane];
}

void widen(const uint16_t* halves, Dtype dtype, float* out, size_t count) {
  size_t i = 0;
  if (dtype == Dtype::kBfloat16) {
    for (; i < count; i++) out[i] = from_bfloat16(halves[i]);
  }
  for (; i + kLanes <= count; i += kLanes) store(out + i, widen_float16(halves + i));
  for (; i < count; i++) out[i] = from_float16(halves[i]);
}

}  // namespace
}  // namespace umbel
