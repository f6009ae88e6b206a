// Instantiates every kernel for the including instruction set.
#pragma once

#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/rowwise.h"

namespace umbel {
namespace {

template <class Format>
constexpr ProductKernels kProducts = {prepare<Format>, linear<Format>, attend<Format>,
                                      sizeof(typename Format::Input)};

constexpr Kernels make_kernels(const char* name) {
  return {name,  kPanel,  kBlock,      {kProducts<Float32>, kProducts<Bfloat16>},
          norm,  rotate,  activate,    add,
          scale, maximum, exponentiate};
}

}  // namespace
}  // namespace umbel
