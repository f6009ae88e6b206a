// The one matrix product, behind linear layers, attention scores and attention's weighted values.
//
// Inputs are broadcast against vectors of columns, so each output is one chain of multiply-adds in
// the order of its terms. No tile shape changes that chain: a row has the same bits in any batch.
#pragma once

#include "kernels/vector.h"

namespace umbel {
namespace {

// A format says how a word of weights meets the inputs: in `kParts` multiplications.
struct Float32 {
  using Input = float;
  static constexpr int kTerms = 1, kParts = 1, kRows = kTileRows, kRunSteps = 128;
  static constexpr size_t words(size_t steps) { return steps; }
  static UMBEL_INLINE void narrow(Floats values, Input* to, int count) { store(to, values, count); }
  static UMBEL_INLINE Floats weights(const Word* words, int) { return load(words); }
  static UMBEL_INLINE Floats input(const Input* terms, int part) { return splat(terms[part]); }
  static UMBEL_INLINE Floats accumulate(Floats input, Floats weights, Floats sum) {
#ifdef UMBEL_HAS_ADD_PRODUCT
    return add_product(input, weights, sum);
#else
    return multiply_add(input, weights, sum);
#endif
  }
};

#ifdef UMBEL_HAS_BFLOAT16_DOT
struct Bfloat16 : Float32 {
  using Input = uint16_t __attribute__((may_alias));
  static constexpr int kTerms = 2, kParts = 1;
  static UMBEL_INLINE void narrow(Floats values, Input* to, int count) {
    const auto halves = narrow_bfloat16(values);
    memcpy(to, &halves, count * sizeof(Input));
  }
  static UMBEL_INLINE Floats input(const Input* terms, int) {
    return (Floats)(load<Word>(terms) + Words{});
  }
  static UMBEL_INLINE Floats accumulate(Floats input, Floats weights, Floats sum) {
    return dot_add((Words)input, (Words)weights, sum);
  }
};
#else
struct Bfloat16 : Float32 {
  static constexpr int kTerms = 2, kParts = 2;
  static UMBEL_INLINE Floats weights(const Word* words, int part) {
    return (Floats)(part == 0 ? load<Words>(words) << 16 : load<Words>(words) & 0xffff0000);
  }
};
#endif

struct Float16 : Float32 {
  static constexpr int kTerms = 2, kParts = 2;
  static UMBEL_INLINE Floats weights(const Word* words, int part) {
    return widen_float16(words + part * kLanes / 2);
  }
};

template <class Format>
constexpr int steps_for(int terms) {
  return (terms + Format::kTerms - 1) / Format::kTerms;
}

template <class Format>
UMBEL_INLINE void prepare(const float* row, int width, void* prepared) {
  auto* terms = static_cast<typename Format::Input*>(prepared);
  for_vectors(width, [&](int i, int n) { Format::narrow(load(row + i, n), terms + i, n); });
  for (int i = width; i % Format::kTerms; i++) terms[i] = 0;
}

// output = initial + input * weights
template <class Format>
struct Product {
  const typename Format::Input* input;  // [rows][input_stride]
  size_t input_stride, run_stride;      // the second is 0 if a row's terms lie together
  const Word* weights;                  // a vector's words are `step_stride` apart
  size_t vector_stride, step_stride;
  const float* initial;  // [rows][initial_stride]; null for zeros
  size_t initial_stride;
  float* output;  // [rows][output_stride]
  size_t output_stride;
  int steps;
  const char* upcoming;    // to prefetch meanwhile; laid out as the weights are
  size_t upcoming_stride;  // bytes of it for each word of each tile
};

// Makes the compiler forget what it knows of a pointer or an index. Left to itself, it keeps an
// address for each term of an unrolled loop, and spills to make room.
template <class T>
UMBEL_INLINE void hide(T& value) {
  asm("" : "+r"(value));
}

// Where each of a few rows or vectors starts.
template <int Count, class T>
struct Starts {
  UMBEL_INLINE Starts(const T* first, size_t stride) {
    UMBEL_UNROLL
    for (int i = 0; i < Count; i++) hide(at[i] = first + i * stride);
  }
  UMBEL_INLINE void advance(size_t distance) {
    UMBEL_UNROLL
    for (int i = 0; i < Count; i++) hide(at[i] += distance);
  }
  const T* at[Count];
};

// A tile of so few rows is a block wide, to have enough sums in flight.
constexpr int kThinRows = 2;

// A thin tile needs the line soon. Taller ones fetch into the L2 cache, and leave the L1 to the run
// that they share.
template <int Rows>
UMBEL_INLINE void prefetch_weights(const void* line) {
  __builtin_prefetch(line, 0, Rows <= kThinRows ? 3 : 2);
}

// Fetches the upcoming weights in step with a tile's own.
template <int Rows, int Vectors>
class Prefetcher {
 public:
  template <class Format>
  UMBEL_INLINE explicit Prefetcher(const Product<Format>& p)
      : at(p.upcoming), vector_bytes_(p.vector_stride * sizeof(Word)), stride_(p.upcoming_stride) {}

  UMBEL_INLINE void fetch(int words) {
    hide(at);
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) prefetch_weights<Rows>(at + v * vector_bytes_);
    at += words * stride_;
  }

  // For the `word`th of an unrolled loop over neighbouring words: once for each cache line.
  UMBEL_INLINE void fetch_line(int word) {
    constexpr int kWords = kLine / sizeof(Words);
    if (word % kWords == 0) fetch(kWords);
  }

  const char* at;

 private:
  const size_t vector_bytes_, stride_;
};

template <class Format, int Rows, int Vectors>
UMBEL_INLINE void begin_sums(const Product<Format>& p, int row, int vector,
                             Floats (&sums)[Rows][Vectors]) {
  UMBEL_UNROLL
  for (int r = 0; r < Rows; r++) {
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) {
      const size_t at = (row + r) * p.initial_stride + (vector + v) * kLanes;
      sums[r][v] = p.initial ? load(p.initial + at) : Floats{};
    }
  }
}

template <class Format, int Rows, int Vectors>
UMBEL_INLINE void store_sums(const Product<Format>& p, int row, int vector,
                             const Floats (&sums)[Rows][Vectors]) {
  float* output = p.output + row * p.output_stride + vector * kLanes;
  const size_t output_stride = p.output_stride;
  UMBEL_UNROLL
  for (int r = 0; r < Rows; r++) {
    UMBEL_UNROLL
    for (int v = 0; v < Vectors; v++) store(output + r * output_stride + v * kLanes, sums[r][v]);
  }
}

template <int Rows, int Vectors, class Format>
UMBEL_APART void tile(Product<Format>& p, int row, int vector) {
  using Input = typename Format::Input;
  const Starts<Rows, char> inputs(reinterpret_cast<const char*>(p.input + row * p.input_stride),
                                  p.input_stride * sizeof(Input));
  const Word* weights = p.weights + vector * p.vector_stride;
  const size_t vector_stride = p.vector_stride, step_stride = p.step_stride;
  Prefetcher<Rows, Vectors> upcoming(p);

  Floats sums[Rows][Vectors];
  begin_sums(p, row, vector, sums);
  constexpr size_t kStepBytes = Format::kTerms * sizeof(Input);
  size_t done = 0;  // bytes of each row
  const auto add_step = [&](int ahead) __attribute__((always_inline)) {
    UMBEL_UNROLL
    for (int part = 0; part < Format::kParts; part++) {
      hide(weights);  // or each word is kept for its second half
      Floats columns[Vectors];
      UMBEL_UNROLL
      for (int v = 0; v < Vectors; v++) {
        columns[v] = Format::weights(weights + v * vector_stride, part);
      }
      UMBEL_UNROLL
      for (int r = 0; r < Rows; r++) {
        const auto* terms = reinterpret_cast<const Input*>(inputs.at[r] + done);
        const Floats term = Format::input(terms + ahead * Format::kTerms, part);
        UMBEL_UNROLL
        for (int v = 0; v < Vectors; v++) {
          sums[r][v] = Format::accumulate(term, columns[v], sums[r][v]);
        }
      }
    }
    weights += step_stride;
  };
  // Where two threads share a core, every instruction beside the arithmetic costs its share.
  constexpr int kUnrolled = 4;
  const size_t end = p.steps * kStepBytes;
  if (step_stride == kLanes) {
    for (; done + kUnrolled * kStepBytes <= end; done += kUnrolled * kStepBytes) {
      hide(done);
      UMBEL_UNROLL
      for (int step = 0; step < kUnrolled; step++) {
        upcoming.fetch_line(step);
        add_step(step);
      }
    }
  }
  for (; done < end; done += kStepBytes) {
    hide(done);
    upcoming.fetch(1);
    add_step(0);
  }
  p.upcoming = upcoming.at;
  store_sums(p, row, vector, sums);
}

template <int Value>
struct Constant {
  static constexpr int kValue = Value;
};

// Calls body(index) with constants from 0 to Count - 1.
template <int Count, class Body>
UMBEL_INLINE void repeat(Body body) {
  if constexpr (Count > 1) repeat<Count - 1>(body);
  body(Constant<Count - 1>{});
}

// Makes a constant of `rows`, which is known only at run time.
template <int Most, class Body>
UMBEL_INLINE void with_height(int rows, int row, Body body) {
  if (rows == Most) return body(Constant<Most>{}, row);
  if constexpr (Most > 1) with_height<Most - 1>(rows, row, body);
}

// Calls body(height, first row) for tiles of even height: 16 rows are 6 + 5 + 5.
template <int Most, class Body>
UMBEL_INLINE void for_tiles(int rows, Body body) {
  const int tiles = (rows + Most - 1) / Most, height = rows / tiles, taller = rows % tiles;
  for (int i = 0, row = 0; i < tiles; i++) {
    with_height<Most>(height + (i < taller), row, body);
    row += height + (i < taller);
  }
}

template <class Format>
constexpr int row_tiles(int rows) {
  return (rows + Format::kRows - 1) / Format::kRows;
}

// One strip of columns for all rows.
template <class Format, int Vectors, int Rows = Format::kRows>
UMBEL_INLINE void strip(Product<Format>& p, int rows, int vector) {
  const char* const upcoming = p.upcoming;
  p.upcoming += vector * p.vector_stride * sizeof(Word);
  for_tiles<Rows>(rows,
                  [&](auto height, int row) { tile<height.kValue, Vectors>(p, row, vector); });
  p.upcoming = upcoming;
}

// As many vectors as make whole tiles. Returns their number.
template <class Format>
UMBEL_INLINE int multiply_whole(Product<Format>& p, int rows, int vectors) {
  int v = 0;
  for (; rows <= kThinRows && v + kPlanes <= vectors; v += kPlanes) {
    strip<Format, kPlanes, kThinRows>(p, rows, v);
  }
  for (; v + kTileVectors <= vectors; v += kTileVectors) strip<Format, kTileVectors>(p, rows, v);
  return v;
}

// The weights to fetch from memory while a task works: up to `end`, and from `then` on.
struct Stream {
  const char *at, *end, *then;
  int sharers;  // tasks that each fetch a part

  UMBEL_INLINE void pass(size_t words) {
    at += words * sizeof(Words) / sharers;
    if (then && at >= end) at = then + (at - end), then = nullptr;
  }
};

// All the rows meet a run of the weights while it is in the L1 cache.
template <class Format>
UMBEL_INLINE void multiply_block(Product<Format> p, int rows, Stream& stream) {
  const int most = rows <= Format::kRows ? p.steps : Format::kRunSteps;
  for (int left = p.steps; left > 0; left -= most) {
    p.steps = least(left, most), p.upcoming = stream.at;
    multiply_whole(p, rows, kPlanes);
    p.initial = p.output, p.initial_stride = p.output_stride;
    p.input += p.run_stride ? p.run_stride : most * Format::kTerms;
    p.weights += Format::words(p.steps) * kLanes;
    stream.pass(Format::words(p.steps));
  }
}

template <class Format>
void multiply(Product<Format>& p, int rows, int vectors) {
  int v = multiply_whole(p, rows, vectors);
  for (; v + 2 <= vectors; v += 2) strip<Format, 2>(p, rows, v);
  if (v < vectors) strip<Format, 1>(p, rows, v);
}

}  // namespace
}  // namespace umbel
