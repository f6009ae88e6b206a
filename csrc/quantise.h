// Weights to and from the quantised steps that kernels.h describes.
#pragma once

#include "kernels/kernels.h"

namespace umbel {

// Where and how one output's weights are stored.
struct QuantisedColumn {
  Word* words;
  size_t stride;  // between words
  int bits, weight_offset;

  void write(const float* weights, int count) const;
  void read(float* weights, int count) const;
};

}  // namespace umbel
