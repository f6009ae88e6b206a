// The product of bfloat16s on the matrix unit. A vector's words are what it loads, as they lie.
//
// It rounds in an order of its own, so even a single row goes through it. A row's sums do not
// depend on the rows beside it.
#pragma once

#include "kernels/amx.h"
#include "kernels/float_layout.h"
#include "kernels/tile.h"

namespace umbel {
namespace {

// A step is one register of weights for each vector.
struct Amx {
  using Input = Bfloat16::Input;
  static constexpr int kTerms = 2 * kAmxRows, kRows = kAmxRows, kRunSteps = 16;
  static constexpr size_t words(size_t steps) { return steps * kAmxRows; }
  static UMBEL_INLINE void narrow(Floats values, Input* to, int count) {
    Bfloat16::narrow(values, to, count);
  }
};

void pack_amx(const SourceRows& rows, int width, Word* words) {
  memset(words + Amx::words(width / Amx::kTerms) * kLanes, 0,
         width % Amx::kTerms ? kAmxRows * sizeof(Words) : 0);
  pack_words(rows, width, words);
}

// Fetches a few lines of some streams after each load of weights. In larger bursts, fetches and
// loads wait for each other.
struct Trickle {
  const char* at;
  size_t streams, stream_stride;
  size_t bytes;  // of each stream: in all, until `amx_multiply` divides them among its loads

  template <int Halves>
  UMBEL_INLINE void fetch() {
    const char* line = at + (-reinterpret_cast<uintptr_t>(at) & (kLine - 1));
    for (at += bytes; line < at; line += kLine) {
      for (size_t i = 0; i < streams; i++) {
        __builtin_prefetch(line + i * stream_stride, 0, Halves == 1 ? 3 : 2);  // L1 or L2
      }
    }
  }
};

// `Halves` registers of rows meet `Vectors` of columns.
template <int Halves, int Vectors>
UMBEL_INLINE void amx_tile(const Product<Amx>& p, int row, int vector, Trickle& upcoming) {
  const auto for_sums = [&](auto body) {
    repeat<Halves * Vectors>([&](auto i) {
      constexpr int kHalf = i.kValue / Vectors, kVector = i.kValue % Vectors;
      body(Constant<2 * kHalf + kVector>{}, row + kHalf * kAmxRows, (vector + kVector) * kLanes);
    });
  };
  for_sums([&](auto sums, int r, int column) {
    if (!p.initial) return amx_zero<sums.kValue>();
    amx_load<sums.kValue>(p.initial + r * p.initial_stride + column,
                          p.initial_stride * sizeof(float));
  });
  const Amx::Input* input = p.input + row * p.input_stride;
  const Word* weights = p.weights + vector * p.vector_stride;
  const size_t input_stride = p.input_stride, vector_stride = p.vector_stride;
  const size_t step_stride = p.step_stride;
  for (int left = p.steps; left > 0; left--) {
    repeat<Vectors>([&](auto v) {
      constexpr int kVector = v.kValue, kWeights = kAmxWeights + kVector % 2;
      amx_load<kWeights>(weights + kVector * vector_stride, step_stride * sizeof(Word));
      upcoming.fetch<Halves>();
      repeat<Halves>([&](auto half) {
        constexpr int kInputs = kAmxInputs + half.kValue;
        if (kVector == 0) {
          amx_load<kInputs>(input + half.kValue * kAmxRows * input_stride,
                            input_stride * sizeof *input);
        }
        amx_add_bfloat16s<2 * half.kValue + kVector, kInputs, kWeights>();
      });
    });
    input += Amx::kTerms, weights += kAmxRows * step_stride;
  }
  for_sums([&](auto sums, int r, int column) {
    amx_store<sums.kValue>(p.output + r * p.output_stride + column,
                           p.output_stride * sizeof(float));
  });
}

UMBEL_INLINE void amx_multiply(const Product<Amx>& p, int rows, int vectors, Trickle upcoming) {
  const int loads = (row_tiles<Amx>(rows) + 1) / 2 * vectors * p.steps;
  upcoming.bytes = (upcoming.bytes + loads - 1) / loads;
  for (int row = 0, v; row < rows; row += 2 * kAmxRows) {
    const int left = rows - row;
    if (left > kAmxRows) {
      amx_shape(kAmxRows, least(left - kAmxRows, kAmxRows));
      for (v = 0; v + 2 <= vectors; v += 2) amx_tile<2, 2>(p, row, v, upcoming);
      if (v < vectors) amx_tile<2, 1>(p, row, v, upcoming);
    } else {
      amx_shape(left, left);
      for (v = 0; v + 4 <= vectors; v += 4) amx_tile<1, 4>(p, row, v, upcoming);
      for (; v + 2 <= vectors; v += 2) amx_tile<1, 2>(p, row, v, upcoming);
      if (v < vectors) amx_tile<1, 1>(p, row, v, upcoming);
    }
  }
}

inline void multiply_block(Product<Amx> p, int rows, Stream& stream) {
  const bool is_lone = rows <= kAmxRows;
  // A step takes a kilobyte of each plane at once, so a lone tile must be a step further ahead.
  const int most = is_lone ? p.steps : Amx::kRunSteps, lead = is_lone ? 1024 : 0;
  for (int left = p.steps; left > 0; left -= most) {
    p.steps = least(left, most);
    const size_t words = Amx::words(p.steps), share = words * sizeof(Words) / stream.sharers;
    amx_multiply(p, rows, kPlanes,
                 {stream.at + lead, kPlanes, p.vector_stride * sizeof(Word), share});
    p.initial = p.output, p.initial_stride = p.output_stride;
    p.input += p.steps * Amx::kTerms, p.weights += words * kLanes;
    stream.pass(words);
  }
}

}  // namespace
}  // namespace umbel
