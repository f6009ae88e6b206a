// Pages of bfloat16 whose two products run on the matrix unit.
//
// A page that a token sees only in part is left to the vector code. That turns on the token's own
// position, so it is the same in any batch.
#pragma once

#include "kernels/amx_tile.h"
#include "kernels/float_pages.h"

namespace umbel {
namespace {

class AmxPages : public FloatPages<Bfloat16> {
 public:
  using FloatPages::FloatPages;

  void score(const Visit& visit, float* scores) {
    if (!suits(visit)) return FloatPages::score(visit, scores);
    Product<Amx> p{};
    p.input = queries_ + visit.row * width_;
    p.input_stride = width_;
    p.weights = task_.keys + visit.slots.page * task_.page_stride;
    p.steps = task_.head_size / Amx::kTerms;
    p.vector_stride = Amx::words(p.steps) * kLanes;
    p.step_stride = kLanes;
    p.output = scores;
    p.output_stride = kPageSize;
    amx_multiply(p, visit.rows, kPageVectors, upcoming(task_.keys, visit));
  }

  void mix(const Visit& visit, float* shares, float* mixed) {
    if (!suits(visit)) return FloatPages::mix(visit, shares, mixed);
    static_assert(kPageSize == Amx::kTerms);
    prepare<Bfloat16>(shares, visit.rows * kPageSize, shares);
    Product<Amx> p{};
    p.input = reinterpret_cast<const Input*>(shares);
    p.input_stride = kPageSize;
    p.weights = task_.values + visit.slots.page * task_.page_stride;
    p.steps = 1;
    p.vector_stride = kLanes;
    p.initial = p.output = mixed;
    p.step_stride = p.initial_stride = p.output_stride = width_;
    amx_multiply(p, visit.rows, width_ / kLanes, upcoming(task_.values, visit));
  }

 private:
  bool suits(const Visit& visit) const {
    return visit.slots.end - visit.slots.first == kPageSize && task_.head_size % Amx::kTerms == 0;
  }

  Trickle upcoming(const Word* base, const Visit& visit) const {
    return {reinterpret_cast<const char*>(base + visit.upcoming.page * task_.page_stride), 1, 0,
            value_words(width_) * sizeof(Word)};
  }
};

}  // namespace
}  // namespace umbel
