// A block of a linear layer, and what follows it while the result is still in the L1 cache.
#pragma once

#include "kernels/activations.h"
#include "kernels/integer_tile.h"

namespace umbel {
namespace {

constexpr int kBlock = kPlanes * kLanes;
// Bytes in each plane.
constexpr int kLookAhead = 1024, kRunsAhead = 258 * sizeof(Words);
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

// A lone tile fetches just ahead of itself, and a lone task's tiles two runs ahead: a whole block
// may not fit the L2 cache twice. Tasks that share a block share the fetching of the next.
inline Stream stream_for(const LinearTask& task, int fetchers, size_t bytes) {
  const char* own = reinterpret_cast<const char*>(task.weights);
  if (fetchers == 1) return {own + kLookAhead, nullptr, nullptr, 1};
  if (task.sharers > 1 || bytes <= kRunsAhead)
    return {task.upcoming, nullptr, nullptr, task.sharers};
  return {own + kRunsAhead, own + bytes, task.upcoming, 1};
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
  const int blocks = task.finish == Finish::kGate ? 2 : 1;
  const size_t block_words = size_t{kLanes} * Format::words(task.steps);
  Stream stream = stream_for(task, fetchers, blocks * block_words * sizeof(Word));
  for (int block = 0; block < blocks; block++) {
    p.weights = task.weights + block * block_words;
    p.initial = task.bias ? task.bias + block * kBlock : nullptr;
    p.output = direct ? task.output : products[0] + block * kBlock;
    multiply_block(p, task.rows, stream);
    if (task.addend) {
      task.addend->add(task.block + block, task.first_row, task.first_row + task.rows, p.output,
                       p.output_stride);
    }
  }
  if (!direct) finish(task, products);
}

}  // namespace
}  // namespace umbel
