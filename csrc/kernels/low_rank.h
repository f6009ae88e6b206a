// The two thin products of an adapter's term, on the tile that all products share.
#pragma once

#include "kernels/tile.h"

namespace umbel {
namespace {

template <class Format>
void multiply_thin(const LowRankTask& task) {
  Product<Format> p{};
  p.input = static_cast<const typename Format::Input*>(task.input);
  p.input_stride = task.input_stride / sizeof *p.input;
  p.weights = task.weights;
  p.step_stride = kLanes;
  p.vector_stride = size_t{kLanes} * task.steps;
  p.initial = task.adds ? task.output : nullptr;
  p.output = task.output;
  p.initial_stride = p.output_stride = task.output_stride;
  p.steps = task.steps;
  p.upcoming = task.upcoming;
  p.upcoming_stride = task.upcoming_stride;
  multiply(p, task.rows, task.vectors);
}

template <class Format>
void prepare_thin(const float* row, int width, void* prepared) {
  prepare<Format>(row, width, prepared);
}

template <class Format>
constexpr LowRankKernels kLowRank = {prepare_thin<Format>, multiply_thin<Format>, Format::kRows,
                                     Format::kTerms, sizeof(typename Format::Input)};

}  // namespace
}  // namespace umbel
