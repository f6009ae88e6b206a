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
  const int strip_width = task.rows <= kThinRows ? kBlock : kPanel;
  for (int left = task.blocks * kBlock / strip_width; left > 0; left--) {
    // The tiles of one strip share the work of fetching the next, so memory is never idle. What
    // follows the last strip is another thread's.
    const Word* next = p.weights + size_t{1} * strip_width * task.steps;
    p.upcoming = reinterpret_cast<const char*>(left > 1 ? next : p.weights);
    p.upcoming_stride = left > 1 ? strip_width * sizeof(Word) / row_tiles(task.rows) : 0;
    multiply(p, task.rows, strip_width / kLanes);
    p.weights = next;
    p.output += strip_width;
    if (p.initial) p.initial += strip_width;
  }
}

}  // namespace
}  // namespace umbel
