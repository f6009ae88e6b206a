// Instantiates every kernel for the including instruction set.
#pragma once

#include "kernels/attention.h"
#include "kernels/float_pages.h"
#include "kernels/linear.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#ifdef UMBEL_HAS_PAIR_DOT
#include "kernels/fixed_pages.h"
#endif

namespace umbel {
namespace {

constexpr size_t one_run(size_t) { return 1; }

template <class Format>
void prepare_in_one_run(const float* row, int width, char* prepared, size_t) {
  prepare<Format>(row, width, prepared);
}

// An odd number of cache lines keeps a tile's rows in different cache sets.
template <class Format>
constexpr size_t floating_row_bytes(size_t steps) {
  return ((steps * Format::kTerms * sizeof(typename Format::Input) + kLine - 1) / kLine | 1) *
         kLine;
}

template <class Format>
constexpr ProductKernels kFloating = {prepare_in_one_run<Format>,
                                      linear<Format>,
                                      Format::words,
                                      one_run,
                                      floating_row_bytes<Format>,
                                      Format::kRows,
                                      Format::kTerms,
                                      sizeof(typename Format::Input) == sizeof(float)};

template <class Format>
constexpr ProductKernels kInteger = {quantise_row,      linear<Format>, Format::words, Format::runs,
                                     Format::row_bytes, Format::kRows,  Format::kTerms};

template <class Pages>
constexpr PageKernels kPages = {Pages::key_words, Pages::value_words, Pages::prefetch_slot,
                                Pages::store_slot, attend<Pages>};

#ifdef UMBEL_HAS_PAIR_DOT
using HalfPages = FixedPages;
constexpr ProductKernels kBfloat16 = {fix_row,          linear<Fixed>, Fixed::words,  Fixed::runs,
                                      Fixed::row_bytes, Fixed::kRows,  Fixed::kTerms, false,
                                      fix_column,       unfix_column};
#else
using HalfPages = FloatPages<Bfloat16>;
constexpr ProductKernels kBfloat16 = kFloating<Bfloat16>;
#endif

constexpr Kernels make_kernels(const char* name) {
  return {name,
          kLanes,
          kWeightOffset,
          {kFloating<Float32>, kBfloat16, kFloating<Float16>, kInteger<Quantised<8>>,
           kInteger<Quantised<4>>},
          {kPages<FloatPages<Float32>>, kPages<HalfPages>},
          norm,
          rotate,
          add,
          scale,
          maximum,
          find,
          exponentiate,
          accumulate,
          multiply_rows,
          activate,
          cap,
          convolve,
          delta_rule};
}

}  // namespace
}  // namespace umbel
