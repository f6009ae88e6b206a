// The matrix product for bfloat16 weights, where the CPU multiplies pairs of 16-bit integers but
// not of bfloat16s. That is quicker than widening them to float32.
//
// A run's sum is an exact integer, and the runs are scaled and added in order.
#pragma once

#include "kernels/fixed_point.h"
#include "kernels/tile.h"

namespace umbel {
namespace {

struct Fixed {
  using Input = InputRun;
  static constexpr int kTerms = 8, kWords = kTerms / 2, kRows = kTileRows,
                       kRunSteps = kRun / kTerms;
  static constexpr size_t runs(size_t steps) { return (steps + kRunSteps - 1) / kRunSteps; }
  static constexpr size_t words(size_t steps) { return steps * kWords + runs(steps); }
  static constexpr size_t row_bytes(size_t) { return sizeof(Input); }
};
static_assert(kLanes % Fixed::kTerms == 0, "rounding must fill a step");

// Adds the products of a pair of terms in each row with words(vector).
template <int Rows, int Vectors, class Load>
UMBEL_INLINE void add_word(const int16_t* terms, size_t row_stride, Load words,
                           Ints (&sums)[Rows][Vectors]) {
  UMBEL_UNROLL
  for (int r = 0; r < Rows; r++) {
    const Words pair = load<Word>(terms + r * row_stride) + Words{};
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) sums[r][v] = add_pairs(pair, words(v), sums[r][v]);
  }
}

template <int Rows, int Vectors>
UMBEL_APART void tile(Product<Fixed>& p, int row, int vector) {
  constexpr size_t kRowTerms = sizeof(InputRun) / sizeof(int16_t);
  const InputRun* run = p.input + row;
  Starts<Vectors, Word> planes(p.weights + vector * p.vector_stride, p.vector_stride);
  Prefetcher<Rows, Vectors> upcoming(p);

  Floats totals[Rows][Vectors];
  begin_sums(p, row, vector, totals);
  for (int steps = p.steps; steps > 0; steps -= Fixed::kRunSteps, run += p.run_stride) {
    const Starts<Vectors, Word> scales = planes;
    planes.advance(kLanes);
    upcoming.fetch(1);
    Ints sums[Rows][Vectors] = {};
    const int16_t* const end = run->terms + least(steps, Fixed::kRunSteps) * Fixed::kTerms;
    for (const int16_t* terms = run->terms; terms < end; terms += Fixed::kTerms) {
      UMBEL_UNROLL
      for (int word = 0; word < Fixed::kWords; word++) {
        upcoming.fetch_line(word);
        const auto words = [&](int v) { return load<Words>(planes.at[v] + word * kLanes); };
        add_word(terms + 2 * word, kRowTerms, words, sums);
      }
      planes.advance(Fixed::kWords * kLanes);
    }
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) {
      UMBEL_UNROLL
      for (int r = 0; r < Rows; r++) {
        const Floats scale = load(scales.at[v]) * run[r].scale;
        totals[r][v] =
            multiply_add(__builtin_convertvector(sums[r][v], Floats), scale, totals[r][v]);
      }
    }
  }
  p.upcoming = upcoming.at;
  store_sums(p, row, vector, totals);
}

}  // namespace
}  // namespace umbel
