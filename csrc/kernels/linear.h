// A block of a linear layer, and what follows it while the result is still in the L1 cache.
#pragma once

#include "kernels/activations.h"
#include "kernels/integer_tile.h"

namespace umbel {
namespace {

constexpr int kBlock = kWideVectors * kLanes;
static_assert(kBlock % kPanel == 0 && kMaxBlock % kBlock == 0);

using Products = float[kMaxRows][2 * kBlock];

void finish(const LinearTask& task, const Products& products) {
  const auto fill = [&](auto value) {
    for (int row = 0; row < task.rows; row++) {
      const size_t at = row * task.output_stride;
      UMBEL_UNROLL
      for (int i = 0; i < kBlock; i += kLanes) {
        store(task.output + at + i, value(products[row] + i, at + i));
      }
    }
  };
  if (task.finish == Finish::kAdd) {
    return fill([&](const float* y, size_t at) { return load(y) + load(task.plus + at); });
  }
  with_activation(task.activation, [&](auto activation) {
    if (task.finish == Finish::kGate) {
      fill([&](const float* y, size_t) { return activation(load(y)) * load(y + kBlock); });
    } else {
      fill([&](const float* y, size_t) { return activation(load(y)); });
    }
  });
}

template <class Format>
void linear(const LinearTask& task) {
  alignas(64) Products products;
  const bool direct = task.finish == Finish::kKeep;
  Product<Format> p{};
  p.input = static_cast<const typename Format::Input*>(task.input);
  p.input_stride = task.input_stride / sizeof *p.input;
  p.weights = task.weights;
  p.step_stride = kPanel;
  p.panel_stride = size_t{kPanel} * Format::kWords * task.steps;
  p.initial = task.bias;
  p.output = direct ? task.output : products[0];
  p.output_stride = direct ? task.output_stride : 2 * kBlock;
  p.steps = task.steps;
  // All tiles share the work of fetching what comes next, so memory is never idle.
  const int strip_bytes = (task.rows <= kThinRows ? kBlock : kPanel) * sizeof(Word);
  const int fetchers = row_tiles<Format>(task.rows) * task.sharers;
  p.upcoming = task.upcoming;
  p.upcoming_stride = (strip_bytes + fetchers - 1) / fetchers;
  multiply_panels(p, task.rows, kWideVectors * (task.finish == Finish::kGate ? 2 : 1));
  if (!direct) finish(task, products);
}

}  // namespace
}  // namespace umbel
