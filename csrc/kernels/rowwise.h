// Kernels that work on one row at a time.
#pragma once

#include "kernels/vector.h"

namespace umbel {
namespace {

void norm(const float* x, const float* gain, const float* bias, float* out, int width,
          float epsilon, bool centre) {
  Floats sum{}, squares{};
  if (centre) for_vectors(width, [&](int i, int n) { sum += load(x + i, n); });
  const float mean = sum_lanes(sum) / width;
  for_vectors(width, [&](int i, int n) {
    const Floats deviation = load(x + i, n, mean) - mean;
    squares = multiply_add(deviation, deviation, squares);
  });
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + epsilon);
  for_vectors(width, [&](int i, int n) {
    const Floats scaled = (load(x + i, n) - mean) * scale * load(gain + i, n);
    store(out + i, bias ? scaled + load(bias + i, n) : scaled, n);
  });
}

void rotate(const float* x, const float* turns, float* out, int head_size, int pairs) {
  for_vectors(pairs, [&](int i, int n) {
    const Floats a = load(x + i, n), b = load(x + pairs + i, n);
    const Floats cosine = load(turns + i, n), sine = load(turns + pairs + i, n);
    store(out + i, a * cosine - b * sine, n);
    store(out + pairs + i, b * cosine + a * sine, n);
  });
  for (int i = 2 * pairs; i < head_size; i++) out[i] = x[i];
}

UMBEL_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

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

void activate(Activation activation, const float* x, const float* factor, float* out, int width) {
  auto apply = [&](auto function) {
    for_vectors(width, [&](int i, int n) {
      const Floats y = function(load(x + i, n));
      store(out + i, factor ? y * load(factor + i, n) : y, n);
    });
  };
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
  }
}

void add(const float* a, const float* b, float* out, int width) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(a + i, n) + load(b + i, n), n); });
}

void scale(const float* x, float factor, float* out, int width) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(x + i, n) * factor, n); });
}

float maximum(const float* x, int width) {
  Floats top = splat(-kInfinity);
  for_vectors(width, [&](int i, int n) { top = larger(load(x + i, n, -kInfinity), top); });
  return max_lanes(top);
}

double exponentiate(const float* x, float shift, float scale, float* out, int width) {
  constexpr int kRun = 512;  // longer float32 sums would lose a vocabulary's tail
  double total = 0;
  for (int start = 0; start < width; start += kRun) {
    Floats sum{};
    for_vectors(least(kRun, width - start), [&](int i, int n) {
      const Floats y = exponential((load(x + start + i, n, -kInfinity) - shift) * scale);
      store(out + start + i, y, n);
      sum += y;
    });
    total += sum_lanes(sum);
  }
  return total;
}

}  // namespace
}  // namespace umbel
