// The feed-forward layer's nonlinearities.
#pragma once

#include "kernels/vector.h"

namespace umbel {
namespace {

UMBEL_INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(-magnitude(x));
  return select(x < 0.f, small, splat(1)) / (1.f + small);
}

// By Abramowitz and Stegun's formula 7.1.26 for erf: absolute error under 1.5e-7.
UMBEL_INLINE Floats normal_cdf(Floats x) {
  constexpr float kCoefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Floats z = magnitude(x) * 0.707106781f;
  const Floats t = 1.f / multiply_add(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  for (float coefficient : kCoefficients) series = multiply_add(series, t, splat(coefficient));
  const Floats tail = 0.5f * series * t * exponential(-z * z);
  return select(x < 0.f, tail, 1.f - tail);
}

// limit * tanh(x / limit). Near 0 a series takes over, since 1 - exp loses its digits there.
UMBEL_INLINE Floats capped(Floats x, float limit) {
  const Floats u = x / limit, square = u * u, small = exponential(-2.f * magnitude(u));
  const Floats far = (1.f - small) / (1.f + small) * limit;
  const Floats near = x * (1.f + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
  return select(square < 0.04f, near, select(x < 0.f, -far, far));
}

constexpr float kClamp = 7;  // of Activation::kClampedSilu

UMBEL_INLINE Floats at_most(Floats x, float limit) { return select(x > limit, splat(limit), x); }

// Calls apply(function), so that the choice is made outside its loops.
template <class Apply>
UMBEL_INLINE void with_activation(Activation activation, Apply apply) {
  switch (activation) {
    case Activation::kSilu:
      return apply([](Floats v) { return v * sigmoid(v); });
    case Activation::kGelu:
      return apply([](Floats v) { return v * normal_cdf(v); });
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 = sigmoid(2u)
      return apply(
          [](Floats v) { return v * sigmoid(1.595769122f * (v + 0.044715f * v * v * v)); });
    case Activation::kRelu:
      return apply([](Floats v) { return larger(Floats{}, v); });
    case Activation::kSigmoid:
      return apply([](Floats v) { return sigmoid(v); });
    case Activation::kClampedSilu:
      return apply(
          [](Floats v) { return at_most(v, kClamp) * sigmoid(1.702f * at_most(v, kClamp)); });
  }
}

}  // namespace
}  // namespace umbel
