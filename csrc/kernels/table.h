// Instantiates every kernel for the including instruction set.
#pragma once

#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/rowwise.h"

namespace umbel {
namespace {

template <class Format, int Bytes = sizeof(typename Format::Input)>
constexpr ProductKernels kFloating = {
    prepare<Format>,        linear<Format>,        Format::kRows, Format::kTerms, 1,
    Format::kTerms * Bytes, Bytes == sizeof(float)};

template <class Format>
constexpr ProductKernels kInteger = {quantise_row,   linear<Format>, Format::kRows,
                                     Format::kTerms, Format::kWords, 2 * sizeof(InputGroup),
                                     false};

constexpr Kernels make_kernels(const char* name) {
  return {name,
          kLanes,
          IntegerDot::kWeightOffset,
          {kFloating<Float32>, kFloating<Bfloat16>, kFloating<Float16>, kInteger<Quantised<8>>,
           kInteger<Quantised<4>>},
          {attend<Float32>, attend<Bfloat16>},
          norm,
          rotate,
          add,
          scale,
          maximum,
          find,
          exponentiate};
}

}  // namespace
}  // namespace umbel
