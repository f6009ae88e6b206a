// KV pages of float32 or bfloat16, laid out as the weights of attention's two products:
//   keys    [kPageVectors][steps over head_size][kLanes] words
//   values  [steps over kPageSize][value_width] words
#pragma once

#include "kernels/halves.h"
#include "kernels/tile.h"
#include "kernels/visit.h"

namespace umbel {
namespace {

template <class Format>
class FloatPages {
 public:
  static size_t key_words(size_t head_size) { return steps_for<Format>(head_size) * kPageSize; }
  static size_t value_words(size_t width) { return kPageSize / Format::kTerms * width; }

  static void prefetch_slot(const SlotTask& task) {
    const size_t depth = steps_for<Format>(task.head_size), width = task.value_width;
    prefetch_to_write(key_column(task, depth), depth * kLanes);
    prefetch_to_write(task.values + task.slot / Format::kTerms * width, width);
  }

  static void store_slot(const SlotTask& task) {
    Word* key = key_column(task, steps_for<Format>(task.head_size));
    for (int i = 0; i < task.head_size; i++) put(key, kLanes, i, 0, task.key[i]);
    for (int i = 0; i < task.head_size; i++) {
      put(task.values, task.value_width, task.slot, i, task.value[i]);
    }
  }

  FloatPages(const AttentionTask& task, size_t rows, float* scratch)
      : task_(task),
        width_(task.value_width),
        queries_(reinterpret_cast<Input*>(scratch)),
        edge_(scratch + rows * width_) {}

  void set_query(size_t row, const float* query) {
    prepare<Format>(query, task_.head_size, queries_ + row * width_);
  }

  void score(const Visit& visit, float* scores) {
    Product<Format> p{};
    p.input = queries_ + visit.row * width_;
    p.input_stride = width_;
    p.weights = task_.keys + visit.slots.page * task_.page_stride;
    p.vector_stride = steps_for<Format>(task_.head_size) * kLanes;
    p.step_stride = kLanes;
    p.output = scores;
    p.output_stride = kPageSize;
    p.steps = steps_for<Format>(task_.head_size);
    prefetch(p, task_.keys, visit);
    multiply(p, visit.rows, visit.slots.vectors());
  }

  // A hidden slot may hold a stale NaN, which a share of zero would not cancel, so it is never
  // multiplied.
  void mix(const Visit& visit, float* shares, float* mixed) {
    if (sizeof(Input) < sizeof(float)) prepare<Format>(shares, visit.rows * kPageSize, shares);
    const Slots slots = visit.slots;
    const Word* values = task_.values + slots.page * task_.page_stride;
    auto add_steps = [&](const Word* weights, int step, int steps) {
      Product<Format> p{};
      p.input = reinterpret_cast<const Input*>(shares) + step * Format::kTerms;
      p.input_stride = kPageSize;
      p.weights = weights;
      p.vector_stride = kLanes;
      p.initial = p.output = mixed;
      p.step_stride = p.initial_stride = p.output_stride = width_;
      p.steps = steps;
      prefetch(p, task_.values, visit);
      multiply(p, visit.rows, width_ / kLanes);
    };
    auto add_half_step = [&](int step, Word half) {
      for (size_t i = 0; i < width_; i += kLanes) {
        store(edge_ + i, (Floats)(load<Words>(values + step * width_ + i) & half));
      }
      add_steps(reinterpret_cast<const Word*>(edge_), step, 1);
    };
    const int first = steps_for<Format>(slots.first), end = slots.end / Format::kTerms;
    if (slots.first % Format::kTerms) add_half_step(first - 1, 0xffff0000);
    if (first < end) add_steps(values + first * width_, first, end - first);
    if (slots.end % Format::kTerms) add_half_step(end, 0x0000ffff);
  }

 protected:
  using Input = typename Format::Input;

  // Sets a term of a column in [steps][stride] words.
  static UMBEL_INLINE void put(Word* words, size_t stride, size_t term, size_t column,
                               float value) {
    if constexpr (Format::kTerms == 1) {
      memcpy(words + term * stride + column, &value, sizeof value);
    } else {
      put_half(words[term / 2 * stride + column], term % 2, to_bfloat16(value));
    }
  }

  void prefetch(Product<Format>& p, const Word* base, const Visit& visit) const {
    p.upcoming = reinterpret_cast<const char*>(base + visit.upcoming.page * task_.page_stride);
    p.upcoming_stride = p.step_stride * sizeof(Word) / row_tiles<Format>(visit.rows);
  }

  const AttentionTask& task_;
  const size_t width_;
  Input* queries_;  // [rows][width]
  float* edge_;     // [width]: a step of values with its hidden half cleared
};

}  // namespace
}  // namespace umbel
