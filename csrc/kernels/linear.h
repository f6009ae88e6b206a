// A linear layer on packed weights.
#pragma once

#include "kernels/tile.h"

namespace umbel {
namespace {

constexpr int kBlock = kWideVectors * kLanes;
static_assert(kBlock % kPanel == 0 && kMaxBlock % kBlock == 0);

template <class Format>
void linear(const LinearTask& task) {
  Product<Format> p{};
  p.input = static_cast<const typename Format::Input*>(task.input);
  p.input_stride = task.input_stride;
  p.weights = task.weights;
  p.step_stride = kPanel;
  p.panel_stride = size_t{kPanel} * task.steps;
  p.initial = task.bias;
  p.output = task.output;
  p.output_stride = task.output_stride;
  p.steps = task.steps;
  // The tiles of one strip share the work of fetching the next, so memory is never idle.
  const size_t strip_width = task.rows <= 2 ? kBlock : kPanel;
  p.upcoming = reinterpret_cast<const char*>(task.weights + strip_width * task.steps);
  p.upcoming_stride = strip_width * sizeof(Word) / row_tiles(task.rows);
  multiply(p, task.rows, task.blocks * kWideVectors);
}

}  // namespace
}  // namespace umbel
