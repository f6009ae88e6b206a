// Kernels that work on one row at a time.
#pragma once

#include "kernels/activations.h"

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
  for_vectors(pairs, [&](int i, int n) __attribute__((always_inline)) {
    const Floats a = load(x + i, n), b = load(x + pairs + i, n);
    const Floats cosine = load(turns + i, n), sine = load(turns + pairs + i, n);
    store(out + i, a * cosine - b * sine, n);
    store(out + pairs + i, b * cosine + a * sine, n);
  });
  for (int i = 2 * pairs; i < head_size; i++) out[i] = x[i];
}

void add(const float* a, const float* b, float* out, int width) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(a + i, n) + load(b + i, n), n); });
}

void scale(const float* x, float factor, float* out, int width) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(x + i, n) * factor, n); });
}

void accumulate(const float* x, float factor, float* sum, int width) {
  for_vectors(width, [&](int i, int n) {
    store(sum + i, multiply_add(load(x + i, n), splat(factor), load(sum + i, n)), n);
  });
}

void multiply_rows(const float* a, const float* b, float* out, int width) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(a + i, n) * load(b + i, n), n); });
}

void activate(const float* x, Activation activation, float* out, int width) {
  with_activation(activation, [&](auto function) {
    for_vectors(width, [&](int i, int n) { store(out + i, function(load(x + i, n)), n); });
  });
}

void cap(const float* x, float limit, float* out, int width) {
  for_vectors(width, [&](int i, int n) { store(out + i, capped(load(x + i, n), limit), n); });
}

float maximum(const float* x, int width) {
  Floats top = splat(-kInfinity);
  for (; width >= 4 * kLanes; width -= 4 * kLanes, x += 4 * kLanes) {  // a shorter chain
    const auto at = [&](int v) { return larger(load(x + v * kLanes), splat(-kInfinity)); };
    top = larger(larger(larger(at(0), at(1)), larger(at(2), at(3))), top);
  }
  for_vectors(width, [&](int i, int n) { top = larger(load(x + i, n, -kInfinity), top); });
  return max_lanes(top);
}

int find(const float* x, float bar, int start, int width) {
  while (start + kLanes <= width && !any(load(x + start) >= bar)) start += kLanes;
  while (start < width && !(x[start] >= bar)) start++;
  return start;
}

double exponentiate(const float* x, float shift, float scale, float* out, int width) {
  constexpr int kStretch = 512;  // longer float32 sums would lose a vocabulary's tail
  double total = 0;
  for (int start = 0; start < width; start += kStretch) {
    Floats sum{};
    for_vectors(least(kStretch, width - start), [&](int i, int n) {
      const Floats y = exponential((load(x + start + i, n, -kInfinity) - shift) * scale);
      if (out) store(out + start + i, y, n);
      sum += y;
    });
    total += sum_lanes(sum);
  }
  return total;
}

}  // namespace
}  // namespace umbel
