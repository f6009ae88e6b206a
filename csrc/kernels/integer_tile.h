// The matrix product for quantised weights.
//
// Inputs are quantised too, in groups within a row. A group's sum is an exact integer, and the
// groups are scaled and added in order, so here too a row has the same bits in any batch.
//
// `IntegerDot` multiplies a word of four weights by four `Term`s, a word of them at a time.
#pragma once

#include "kernels/tile.h"

namespace umbel {
namespace {

using Term = IntegerDot::Term;

struct __attribute__((may_alias)) InputGroup {
  Term terms[kGroup];  // of each four 16-bit ones, the even come first
  float scale;
  int32_t start;  // of the sum: it cancels the weights' offset
};

template <int Bits>
struct Quantised {
  using Input = InputGroup;
  static constexpr int kTerms = 2 * kGroup, kWords = 1 + 2 * Bits, kRows = 4;
};

struct OffsetLevels {
  uint8_t bytes[16];
  constexpr OffsetLevels() : bytes() {
    for (int i = 0; i < 16; i++) bytes[i] = kLevels[i] + IntegerDot::kWeightOffset;
  }
};
constexpr OffsetLevels kOffsetLevels;

UMBEL_INLINE void quantise_group(const float* x, InputGroup& group) {
  constexpr float kLimit = sizeof(Term) == 1 ? 127 : 32767;
  Floats top = splat(1e-30f), spoilt{};
  UMBEL_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    top = larger(magnitude(load(x + i)), top);
    spoilt += load(x + i) * 0.f;  // NaN unless all are finite
  }
  const float peak = max_lanes(top), inverse = kLimit / peak;
  group.scale = any(spoilt != 0.f) ? __builtin_nanf("") : peak / kLimit;
  Words total{};
  UMBEL_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    // Adding 1.5 * 2^23 rounds to an integer, in the low bits.
    const Words whole = (Words)(load(x + i) * inverse + 12582912.f) - 0x4b400000;
    total += whole;
    Term terms[kLanes];
    UMBEL_UNROLL
    for (int lane = 0; lane < kLanes; lane++) {
      const int swapped = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1;
      terms[lane] = whole[sizeof(Term) == 1 ? lane : swapped];
    }
    memcpy(group.terms + i, terms, sizeof terms);
  }
  Word sum = 0;
  for (int lane = 0; lane < kLanes; lane++) sum += total[lane];
  group.start = -sum * IntegerDot::kWeightOffset;
}

void quantise_row(const float* row, int width, void* prepared) {
  auto* group = static_cast<InputGroup*>(prepared);
  for (; width >= 2 * kGroup; width -= 2 * kGroup) {
    for (int i = 0; i < 2; i++, row += kGroup) quantise_group(row, *group++);
  }
  if (width == 0) return;
  float padded[2 * kGroup] = {};
  memcpy(padded, row, width * sizeof(float));
  quantise_row(padded, 2 * kGroup, group);
}

// Adds the products of four terms, from `first` on in each row's group.
template <int Rows, int Vectors>
UMBEL_INLINE void add_quad(const InputGroup* input, size_t input_stride, int first,
                           const Words (&bytes)[Vectors], Ints (&sums)[Rows][Vectors]) {
  UMBEL_UNROLL
  for (size_t part = 0; part < sizeof(Term); part++) {
    Words columns[Vectors];
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) columns[v] = IntegerDot::weights(bytes[v], part);
    UMBEL_UNROLL
    for (int r = 0; r < Rows; r++) {
      const Words terms = load<Word>(input[r * input_stride].terms + first + 2 * part) + Words{};
      UMBEL_UNROLL
      for (int v = 0; v < Vectors; v++) {
        sums[r][v] = IntegerDot::accumulate(terms, columns[v], sums[r][v]);
      }
    }
  }
}

template <int Rows, int Vectors, int Bits>
void tile(Product<Quantised<Bits>>& p, int row, int vector) {
  const InputGroup* input = p.input + row * p.input_stride;
  const Word* weights = p.weights + vector * p.vector_stride;
  const size_t input_stride = p.input_stride, vector_stride = p.vector_stride;
  const size_t upcoming_stride = p.upcoming_stride;
  const char* upcoming = p.upcoming;
  const auto next_words = [&] {
    prefetch_words<Vectors>(upcoming, vector_stride);
    upcoming += upcoming_stride;
    return (weights += kLanes) - kLanes;
  };

  Floats totals[Rows][Vectors];
  begin_sums(p, row, vector, totals);
  for (int step = p.steps; step > 0; step--) {
    const Word* scales = next_words();
    for (int half = 0; half < 2; half++, input++) {
      Ints sums[Rows][Vectors];
      UMBEL_UNROLL
      for (int r = 0; r < Rows; r++) {
        UMBEL_UNROLL
        for (int v = 0; v < Vectors; v++) sums[r][v] = input[r * input_stride].start + Ints{};
      }
#pragma GCC unroll 2
      for (int first = 0; first < kGroup; first += 32 / Bits) {
        const Word* words = next_words();
        UMBEL_UNROLL
        for (int nibble = 0; nibble < 8 / Bits; nibble++) {
          hide(words);
          Words bytes[Vectors];
          UMBEL_UNROLL
          for (int v = 0; v < Vectors; v++) {
            bytes[v] = load<Words>(words + v * vector_stride);
            if (Bits == 8) continue;
            bytes[v] = look_up(kOffsetLevels.bytes, bytes[v] >> 4 * nibble & 0x0f0f0f0f);
          }
          add_quad(input, input_stride, first + 4 * nibble, bytes, sums);
        }
      }
      UMBEL_UNROLL
      for (int v = 0; v < Vectors; v++) {
        const Words both = load<Words>(scales + v * vector_stride);
        const Floats scale = (Floats)(both >> 16 * half << 16);
        UMBEL_UNROLL
        for (int r = 0; r < Rows; r++) {
          const Floats sum = __builtin_convertvector(sums[r][v], Floats);
          totals[r][v] = multiply_add(sum, scale * input[r * input_stride].scale, totals[r][v]);
        }
      }
    }
  }
  p.upcoming = upcoming;
  store_sums(p, row, vector, totals);
}

}  // namespace
}  // namespace umbel
