// Instantiates every kernel for the including instruction set.
#pragma once

#include "kernels/attention.h"
#include "kernels/float_layout.h"
#include "kernels/float_pages.h"
#include "kernels/ggml_blocks.h"
#include "kernels/linear.h"
#include "kernels/low_rank.h"
#include "kernels/quantise.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#ifdef UMBEL_HAS_PAIR_DOT
#include "kernels/fixed_pages.h"
#endif
#ifdef UMBEL_HAS_AMX
#include "kernels/amx_pages.h"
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

// A task's inputs stay in the L2 cache while it passes over them for each strip of columns. A
// quantised task passes once, and has more rows to repay the decoding of its weights.
constexpr int kFloatTaskRows = 48;

template <class Format>
constexpr ProductKernels floating(Packing packing, int task_rows = kFloatTaskRows) {
  return {prepare_in_one_run<Format>,
          linear<Format>,
          Format::words,
          one_run,
          floating_row_bytes<Format>,
          Format::kRows,
          task_rows,
          Format::kTerms,
          sizeof(typename Format::Input) == sizeof(float),
          packing};
}

template <class Layout>
constexpr ProductKernels integer(decltype(Packing::pack) pack, int block_terms, int block_bytes) {
  using Format = Quantised<Layout>;
  return {quantise_row<SumsOf<Layout>, Layout::kCentre>,
          linear<Format>,
          Format::words,
          Format::runs,
          Format::row_bytes,
          Format::kRows,
          kMaxRows,
          Format::kTerms,
          false,
          {pack, Layout::unpack, block_terms, block_bytes}};
}

template <class Layout, class Blocks>
constexpr ProductKernels kGgml =
    integer<Layout>(pack_blocks<Layout, Blocks>, Blocks::kTerms, Blocks::kBlockBytes);

template <class Pages>
constexpr PageKernels kPages = {Pages::key_words, Pages::value_words, Pages::prefetch_slot,
                                Pages::store_slot, attend<Pages>};

#ifdef UMBEL_HAS_PAIR_DOT
using HalfPages = FixedPages;
constexpr ProductKernels kBfloat16 = {
    fix_row,      linear<Fixed>,  Fixed::words,  Fixed::runs, Fixed::row_bytes,
    Fixed::kRows, kFloatTaskRows, Fixed::kTerms, false,       {fix_columns, unfix_column, 1, 2}};
#elif defined(UMBEL_HAS_AMX)
using HalfPages = AmxPages;
constexpr ProductKernels kBfloat16 = floating<Amx>({pack_amx, unpack_bfloat16, 1, 2}, kMaxRows);
#else
using HalfPages = FloatPages<Bfloat16>;
constexpr ProductKernels kBfloat16 = floating<Bfloat16>({pack_words, unpack_bfloat16, 1, 2});
#endif

constexpr Kernels make_kernels(const char* name) {
  return {name,
          kLanes,
          {floating<Float32>({pack_words, unpack_float32, 1, 4}), kBfloat16,
           floating<Float16>({pack_float16, unpack_float16, 1, 2, 2}),
           integer<Int8>(quantise<Int8, to_bytes>, 1, 4),
           integer<Int4>(quantise<Int4, to_levels>, 1, 4), kGgml<Q4_0, SmallBlocks<2, 4>>,
           kGgml<Q5_0, SmallBlocks<2, 5>>, kGgml<Q5_1, SmallBlocks<4, 5>>,
           kGgml<Q8_0, SmallBlocks<2, 8>>, kGgml<Mxfp4, SmallBlocks<1, 4>>,
           kGgml<Q4_K, OffsetBlocks<4>>, kGgml<Q5_K, OffsetBlocks<5>>, kGgml<Q6_K, SixBitBlocks>},
          {kPages<FloatPages<Float32>>, kPages<HalfPages>},
          {kLowRank<Float32>, kLowRank<Bfloat16>},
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
          delta_rule,
          widen};
}

}  // namespace
}  // namespace umbel
