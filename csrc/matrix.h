// A weight matrix, packed in panels of output columns: [panels][steps over inputs][panel] words.
#pragma once

#include <memory>
#include <vector>

#include "cpu.h"

namespace umbel {

class Matrix {
 public:
  Matrix(std::shared_ptr<Cpu> cpu, int outputs, int inputs, Dtype dtype);

  // Packs the weights of `count` outputs, from `first` on. `source` is [count][inputs] of `dtype`.
  void fill(int first, int count, const void* source);

  // The weights of one output: an embedding, so that a tied matrix is kept once.
  void unpack(int output, float* row) const;

  // out = x W' + bias. `bias` and the rows of `out` are padded to kMaxBlock.
  void apply(Rows x, const float* bias, Rows out) const;

  const std::shared_ptr<Cpu> cpu;
  const int outputs, inputs;
  const Dtype dtype;

 private:
  Word* column(size_t output) const;

  const size_t steps_;
  Word* words_;
};

}  // namespace umbel
