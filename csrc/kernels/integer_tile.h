// The matrix product for quantised weights.
//
// Inputs are quantised too, in groups within a row. A group's sum is an exact integer, and the
// groups are scaled and added in order, so here too a row has the same bits in any batch.
#pragma once

#include "kernels/tile.h"

namespace umbel {
namespace {

struct __attribute__((may_alias)) InputGroup {
  int8_t terms[kGroup];
  float scale;
  int32_t start;  // of the sum: it cancels the weights' offset
};

template <int Bits>
struct Quantised {
  using Input = InputGroup;
  static constexpr int kTerms = 2 * kGroup, kRows = 4;
  static constexpr size_t words(size_t steps) { return steps * (1 + 2 * Bits); }
  static constexpr size_t runs(size_t steps) { return steps; }
  static constexpr size_t row_bytes(size_t) { return 2 * sizeof(Input); }
};

struct OffsetLevels {
  uint8_t bytes[16];
  constexpr OffsetLevels() : bytes() {
    for (int i = 0; i < 16; i++) bytes[i] = kLevels[i] + kWeightOffset;
  }
};
constexpr OffsetLevels kOffsetLevels;

UMBEL_INLINE void quantise_group(const float* x, InputGroup& group) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  Floats top = splat(1e-30f), spoilt{};
  UMBEL_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    const Floats terms = load(x + i);
    top = larger(magnitude(terms), top);
    // Two terms that add up to at most 128, times unsigned bytes, fit 16 bits.
    if (kNarrowPairs) top = larger(magnitude(terms + (Floats)((Pairs)terms >> 32)), top);
    spoilt += terms * 0.f;  // NaN unless all are finite
  }
  const float peak = max_lanes(top), inverse = 127 / peak;
  group.scale = any(spoilt != 0.f) ? __builtin_nanf("") : peak / 127;
  Words total{};
  int32_t wholes[kGroup];
  UMBEL_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    const Ints whole = nearest(load(x + i) * inverse);
    total += (Words)whole;
    memcpy(wholes + i, &whole, sizeof whole);
  }
  for (int i = 0; i < kGroup; i++) group.terms[i] = wholes[i];
  Word sum = 0;
  for (int lane = 0; lane < kLanes; lane++) sum += total[lane];
  group.start = -sum * kWeightOffset;
}

void quantise_row(const float* row, int width, char* prepared, size_t run_stride) {
  for (; width >= 2 * kGroup; width -= 2 * kGroup, prepared += run_stride) {
    auto* groups = reinterpret_cast<InputGroup*>(prepared);
    for (int i = 0; i < 2; i++, row += kGroup) quantise_group(row, groups[i]);
  }
  if (width == 0) return;
  float padded[2 * kGroup] = {};
  memcpy(padded, row, width * sizeof(float));
  quantise_row(padded, 2 * kGroup, prepared, run_stride);
}

// Adds the products of four terms, from `first` on in each row's group.
template <int Rows, int Vectors>
UMBEL_INLINE void add_quad(const InputGroup* input, int first, const Words (&bytes)[Vectors],
                           Ints (&sums)[Rows][Vectors]) {
  UMBEL_UNROLL
  for (int r = 0; r < Rows; r++) {
    const Words terms = load<Word>(input[2 * r].terms + first) + Words{};
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) sums[r][v] = add_quads(terms, bytes[v], sums[r][v]);
  }
}

template <int Rows, int Vectors, int Bits>
UMBEL_APART void tile(Product<Quantised<Bits>>& p, int row, int vector) {
  const InputGroup* run = p.input + 2 * row;
  Starts<Vectors, Word> planes(p.weights + vector * p.vector_stride, p.vector_stride);
  Prefetcher<Vectors> upcoming(p);

  Floats totals[Rows][Vectors];
  begin_sums(p, row, vector, totals);
  for (int step = p.steps; step > 0; step--, run += p.run_stride) {
    upcoming.fetch(1);
    UMBEL_UNROLL
    for (int half = 0; half < 2; half++) {
      const InputGroup* input = run + half;
      Ints sums[Rows][Vectors];
      UMBEL_UNROLL
      for (int r = 0; r < Rows; r++) {
        UMBEL_UNROLL
        for (int v = 0; v < Vectors; v++) sums[r][v] = input[2 * r].start + Ints{};
      }
      UMBEL_UNROLL
      for (int word = 0; word < Bits; word++) {
        upcoming.fetch_line(word);
        UMBEL_UNROLL
        for (int nibble = 0; nibble < 8 / Bits; nibble++) {
          Words bytes[Vectors];
          UMBEL_UNROLL
          for (int v = 0; v < Vectors; v++) {
            hide(planes.at[v]);
            bytes[v] = load<Words>(planes.at[v] + (1 + half * Bits + word) * kLanes);
            if (Bits == 8) continue;
            bytes[v] = look_up(kOffsetLevels.bytes, bytes[v] >> 4 * nibble & 0x0f0f0f0f);
          }
          add_quad(input, 32 / Bits * word + 4 * nibble, bytes, sums);
        }
      }
      UMBEL_UNROLL
      for (int v = 0; v < Vectors; v++) {
        const Words both = load<Words>(planes.at[v]);
        const Floats scale = (Floats)(half ? both & 0xffff0000 : both << 16);
        UMBEL_UNROLL
        for (int r = 0; r < Rows; r++) {
          const Floats sum = __builtin_convertvector(sums[r][v], Floats);
          totals[r][v] = multiply_add(sum, scale * input[2 * r].scale, totals[r][v]);
          settle(totals[r][v]);
        }
      }
    }
    planes.advance(Quantised<Bits>::words(1) * kLanes);
  }
  p.upcoming = upcoming.at;
  store_sums(p, row, vector, totals);
}

}  // namespace
}  // namespace umbel
