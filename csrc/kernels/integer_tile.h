// The matrix product for quantised weights.
//
// Inputs are quantised too, in groups within a row. A group's sum is an exact integer, and the
// groups are scaled and added in order, so here too a row has the same bits in any batch.
#pragma once

#include "kernels/integer_rows.h"
#include "kernels/tile.h"

namespace umbel {
namespace {

template <class Layout>
struct Quantised : Layout {
  using Input = InputGroup;
  static constexpr int kRows = kIntegerRows;
  static constexpr size_t runs(size_t groups) { return (groups + kRunGroups - 1) / kRunGroups; }
  static constexpr size_t row_bytes(size_t) { return kRunGroups * sizeof(Input); }
};

// One run of a block, for all of a task's rows.
struct RunOperands {
  const InputGroup* input;  // [rows][kRunGroups]
  const Word* codes;
  size_t vector_stride;
  int groups;
  const char* upcoming;
  size_t upcoming_planes, upcoming_stride;  // in bytes
  int fetches;                              // for each group of each tile
  Factors factors[kPlanes];
  Floats totals[kMaxRows][kPlanes];
};

template <class Sums>
UMBEL_INLINE Ints add_quad(Words input, Words codes, Ints sum, bool is_first) {
#ifdef UMBEL_HAS_SHORT_SUMS
  if (Sums::kShort) {
    const Ints products = pair_products(input, codes);
    return is_first && !Sums::kCentred ? products : add_shorts(products, sum);
  }
#endif
  return add_quads(input, codes, is_first && !Sums::kCentred ? Ints{} : sum);
}

template <class Sums>
UMBEL_INLINE Floats add_part(const InputGroup& input, Ints sum, Floats scale, Floats total) {
#ifdef UMBEL_HAS_SHORT_SUMS
  if (Sums::kShort) {
    return multiply_add(to_floats(join_shorts(sum, input.multiple + Words{})), scale, total);
  }
#endif
  return multiply_add(to_floats(sum), scale * input.scale, total);
}

#ifdef UMBEL_HAS_BYTE_SQUARES
// The same integers, two rows at a time. An odd row is paired with itself.
template <class Sums, class Codes, int Rows, int Vectors>
UMBEL_INLINE void sum_squares(const InputGroup* input, Starts<Vectors, Word>& planes, int part,
                              Ints (&sums)[Rows][Vectors]) {
  constexpr int kPartQuads = kQuads / Sums::kParts;
  Ints squares[(Rows + 1) / 2][Vectors][2] = {};
  UMBEL_UNROLL
  for (int i = 0; i < kPartQuads; i += 2) {
    const int j = part * kPartQuads + i;
    const auto terms = [&](int r) { return input[least(r, Rows - 1) * kRunGroups].terms + 4 * j; };
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) {
      hide(planes.at[v]);
      const Words first = Codes::quad(planes.at[v], j), second = Codes::quad(planes.at[v], j + 1);
      UMBEL_UNROLL
      for (int r = 0; r < Rows; r += 2) {
        const Words rows = join_rows(terms(r), terms(r + 1));
        auto& [left, right] = squares[r / 2][v];
        left = add_square(rows, zip_low(first, second), left);
        right = add_square(rows, zip_high(first, second), right);
      }
    }
  }
  UMBEL_UNROLL
  for (int r = 0; r < Rows; r++) {
    const Word start = Sums::kCentred ? input[r * kRunGroups].starts[part] : 0;
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) sums[r][v] = row_of(squares[r / 2][v], r % 2) + int(start);
  }
}
#endif

// The exact sums of one part of a group.
template <class Sums, class Codes, int Rows, int Vectors>
UMBEL_INLINE void sum_part(const InputGroup* input, Starts<Vectors, Word>& planes, int part,
                           Ints (&sums)[Rows][Vectors]) {
#ifdef UMBEL_HAS_BYTE_SQUARES
  if (Rows > 1) return sum_squares<Sums, Codes>(input, planes, part, sums);
#endif
  constexpr int kPartQuads = kQuads / Sums::kParts;
  UMBEL_UNROLL
  for (int i = 0; i < kPartQuads; i++) {
    const int j = part * kPartQuads + i;
    Words codes[Vectors];
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) {
      hide(planes.at[v]);
      codes[v] = Codes::quad(planes.at[v], j);
    }
    UMBEL_UNROLL
    for (int r = 0; r < Rows; r++) {
      const InputGroup& own = input[r * kRunGroups];
      const Words terms = load<Word>(own.terms + 4 * j) + Words{};
      UMBEL_UNROLL
      for (int v = 0; v < Vectors; v++) {
        if (i == 0) sums[r][v] = (Ints)(own.starts[part] + Words{});
        sums[r][v] = add_quad<Sums>(terms, codes[v], sums[r][v], i == 0);
      }
    }
  }
}

template <class Sums, class Codes, int Rows, int Vectors>
UMBEL_APART void integer_tile(RunOperands& p, int row, int vector) {
  Starts<Vectors, Word> planes(p.codes + vector * p.vector_stride, p.vector_stride);
  const InputGroup* input = p.input + row * kRunGroups;
  const Floats* factors = p.factors[vector][0];
  Floats* totals = p.totals[row] + vector;
  const char* next = p.upcoming + vector * p.upcoming_planes;
  for (int groups = p.groups; groups > 0; groups--, input++, factors += 2) {
    for (int i = p.fetches; i > 0; i--, next += p.upcoming_stride) {
      UMBEL_UNROLL
      for (int v = 0; v < Vectors; v++) prefetch_weights<Rows>(next + v * p.upcoming_planes);
    }
    UMBEL_UNROLL
    for (int part = 0; part < Sums::kParts; part++) {
      Ints sums[Rows][Vectors];
      sum_part<Sums, Codes>(input, planes, part, sums);
      hide(totals);  // or they are kept in registers that the sums need
      UMBEL_UNROLL
      for (int r = 0; r < Rows; r++) {
        const InputGroup group = input[r * kRunGroups];
        UMBEL_UNROLL
        for (int v = 0; v < Vectors; v++) {
          const Floats* own = factors + v * 2 * kRunGroups;
          Floats total = totals[r * kPlanes + v];
          if (Sums::kHasOffset) total = multiply_add(own[1], splat(group.total), total);
          totals[r * kPlanes + v] = add_part<Sums>(group, sums[r][v], own[part], total);
        }
      }
    }
    planes.advance(Codes::kWords * kLanes);
  }
}

template <class Sums, class Codes, int Vectors, int Rows>
UMBEL_INLINE void integer_tiles(RunOperands& p, int rows) {
  for_tiles<Rows>(rows, [&](auto height, int row) {
    for (int vector = 0; vector < kPlanes; vector += Vectors) {
      integer_tile<Sums, Codes, height.kValue, Vectors>(p, row, vector);
    }
    p.upcoming += p.groups * p.fetches * p.upcoming_stride;
  });
}

// A few rows decode the weights as they go. For more, each run is decoded once, to bytes that stay
// in the L1 cache.
template <class Layout>
void multiply_block(Product<Quantised<Layout>> product, int rows, Stream& stream) {
  using Sums = SumsOf<Layout>;
  using Packed = typename Layout::Codes;
  constexpr int kRunWords = Layout::run_words(kRunGroups);
  const bool is_thin = rows <= kThinRows, decodes = !is_thin && Packed::kWords < 8;
  const size_t share = product.upcoming_stride * kRunWords;  // bytes for each tile of a run

  RunOperands p;
  Words bytes[kPlanes][kRunGroups][kQuads];
  p.input = product.input;
  p.vector_stride = decodes ? kRunGroups * kQuads * kLanes : product.vector_stride;
  p.upcoming_planes = product.vector_stride * sizeof(Word);
  p.fetches = (share + kRunGroups * kLine - 1) / (kRunGroups * kLine);
  p.upcoming_stride = (share + kRunGroups * p.fetches - 1) / (kRunGroups * p.fetches);
  // A lone tile that decodes must be a run ahead.
  const bool is_lone = product.upcoming_stride == sizeof(Words);
  const auto bias = [&](int v) {
    return product.initial ? load(product.initial + v * kLanes) : Floats{};
  };
  for (int row = 0; row < rows; row++) {
    for (int v = 0; v < kPlanes; v++) p.totals[row][v] = Sums::kShort ? Floats{} : bias(v);
  }
  const Word* run = product.weights;
  for (int left = product.steps; left > 0; left -= kRunGroups, run += kRunWords * kLanes) {
    p.groups = least(left, kRunGroups), p.upcoming = stream.at + (decodes && is_lone ? share : 0);
    const Word* codes = run + Layout::group_at(0, p.groups);
    p.codes = decodes ? reinterpret_cast<const Word*>(bytes) : codes;
    for (int v = 0; v < kPlanes; v++) {
      Factors& factors = p.factors[v];
      Layout::Scales::widen(run + v * product.vector_stride, p.groups, factors);
      for (int g = 0; Sums::kHasOffset && Sums::kCentred && g < p.groups; g++) {
        factors[g][1] = multiply_add(factors[g][0], splat(Layout::kCentre), factors[g][1]);
      }
      for (int g = 0; decodes && g < p.groups; g++) {
        const Word* group = codes + v * product.vector_stride + g * Packed::kWords * kLanes;
        UMBEL_UNROLL
        for (int j = 0; j < kQuads; j++) bytes[v][g][j] = Packed::quad(group, j);
      }
    }
    if (is_thin) {
      integer_tiles<Sums, Packed, kPlanes, kThinRows>(p, rows);
    } else {
      integer_tiles<Sums, Codes<8>, kTileVectors, kIntegerRows>(p, rows);
    }
    p.input += product.run_stride;
    stream.pass(Layout::run_words(p.groups));
  }
  for (int row = 0; row < rows; row++) {
    const Floats scale = splat(product.input[row * kRunGroups].scale);
    for (int v = 0; v < kPlanes; v++) {
      const Floats total = p.totals[row][v];
      store(product.output + row * product.output_stride + v * kLanes,
            Sums::kShort ? multiply_add(total, scale, bias(v)) : total);
    }
  }
}

}  // namespace
}  // namespace umbel
