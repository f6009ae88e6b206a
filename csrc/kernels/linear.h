// A block of a linear layer, and what follows it while the result is still in the L1 cache.
#pragma once

#include "kernels/activations.h"
#include "kernels/integer_tile.h"

namespace umbel {
namespace {

constexpr int kBlock = kPlanes * kLanes;
constexpr int kLookAhead = 384;  // bytes in each plane
static_assert(kPlanes % kTileVectors == 0 && kMaxBlock % kBlock == 0);

using Products = float[kMaxRows][2 * kBlock];

void finish(const LinearTask& task, Products& products) {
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
    return fill([&](const float* y, size_t at) { return load(y) + load(task.residual + at); });
  }
  if (task.finish == Finish::kGate && task.activation == Activation::kClampedSilu) {
    for (int row = 0; row < task.rows; row++) {
      for (float* y = products[row] + kBlock; y < products[row] + 2 * kBlock; y += kLanes) {
        store(y, larger(splat(-kClamp), at_most(load(y), kClamp)) + 1.f);
      }
    }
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
  // Another core may hold these lines.
  for (int row = 0; row < task.rows; row++)
    prefetch_to_write(task.output + row * task.output_stride, kBlock);
  Product<Format> p{};
  p.input = static_cast<const typename Format::Input*>(task.input);
  p.input_stride = task.input_stride / sizeof *p.input;
  p.run_stride = task.run_stride / sizeof *p.input;
  p.step_stride = kLanes;
  p.vector_stride = task.plane_stride;
  p.output_stride = direct ? task.output_stride : 2 * kBlock;
  p.steps = task.steps;
  const int fetchers = row_tiles<Format>(task.rows) * task.sharers;
  p.upcoming_stride = (sizeof(Words) + fetchers - 1) / fetchers;
  for (int block = 0; block < (task.finish == Finish::kGate ? 2 : 1); block++) {
    const size_t words = size_t{kLanes} * Format::words(task.steps) * block;
    p.weights = task.weights + words;
    p.initial = task.bias ? task.bias + block * kBlock : nullptr;
    p.output = direct ? task.output : products[0] + block * kBlock;
    // A lone tile fetches just ahead of itself. Several share the work of fetching the next block.
    p.upcoming = fetchers == 1 ? reinterpret_cast<const char*>(p.weights) + kLookAhead
                               : task.upcoming + words * sizeof(Word);
    multiply_block(p, task.rows);
    if (task.addend) {
      task.addend->add(task.block + block, task.first_row, task.first_row + task.rows, p.output,
                       p.output_stride);
    }
  }
  if (!direct) finish(task, products);
}

}  // namespace
}  // namespace umbel
