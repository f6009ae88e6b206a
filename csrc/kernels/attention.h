// Paged attention: an online softmax over each token's pages, in ascending order.
//
// Pages are the outer loop. Neighbouring tokens that see the same slots of the same page meet it
// together, as one matrix product, be they a prompt's tokens or branches of one prefix.
#pragma once

#include "kernels/tile.h"

namespace umbel {
namespace {

// The slots [first, end) of a page.
struct Slots {
  int page, first, end;
  bool operator==(const Slots& o) const {
    return page == o.page && first == o.first && end == o.end;
  }
};

// What a token sees of the `index`th page of its sequence: nothing if `end` is 0.
inline Slots visible(const Attender& token, int index) {
  const int first = greatest(token.first - index * kPageSize, 0);
  const int end = least(token.end - index * kPageSize, kPageSize);
  return first < end ? Slots{token.pages[index], first, end} : Slots{};
}

template <class Format>
class Attention {
 public:
  explicit Attention(const AttentionTask& task)
      : task_(task), rows_(task.token_count * task.group), width_(task.value_width) {
    float* free = task.scratch;
    auto take = [&](size_t floats) { return (free += floats) - floats; };
    queries_ = reinterpret_cast<Input*>(take(rows_ * width_));
    mixed_ = take(rows_ * width_);
    scores_ = take(rows_ * kPageSize);
    shares_ = reinterpret_cast<Input*>(take(rows_ * kPageSize));
    totals_ = take(rows_ * kMaxLanes);
    edge_ = take(width_);
    peaks_ = take(rows_);
  }

  void run() {
    begin();
    int first = task_.tokens[0].first, end = 0;
    for (int i = 0; i < task_.token_count; i++) {
      first = least(first, task_.tokens[i].first);
      end = greatest(end, task_.tokens[i].end);
    }
    for (int index = first / kPageSize; index * kPageSize < end; index++) {
      for (int i = 0, next; i < task_.token_count; i = next) {
        const Slots slots = visible(task_.tokens[i], index);
        next = i + 1;
        while (next < task_.token_count && visible(task_.tokens[next], index) == slots) next++;
        if (slots.end == 0) continue;
        const Slots after = visible(task_.tokens[i], index + 1);
        const int row = i * task_.group, rows = (next - i) * task_.group;
        const int upcoming = after.end ? after.page : slots.page;
        score(slots.page, upcoming, row, rows);
        for (int r = row; r < row + rows; r++) weigh(slots, r, bias_for(index, r));
        mix(slots, upcoming, row, rows);
      }
    }
    finish();
  }

 private:
  using Input = typename Format::Input;
  static constexpr int kPageVectors = kPageSize / kLanes;

  // Where a query row lies in the task's input or output.
  size_t offset(size_t row, size_t stride) const {
    return task_.tokens[row / task_.group].row * stride + row % task_.group * task_.head_size;
  }

  void begin() {
    for (size_t row = 0; row < rows_; row++) {
      const float* query = task_.queries + offset(row, task_.query_stride);
      prepare<Format>(query, task_.head_size, queries_ + row * width_);
      peaks_[row] = -kInfinity;
    }
    memset(mixed_, 0, rows_ * width_ * sizeof(float));
    memset(totals_, 0, rows_ * kLanes * sizeof(float));
  }

  // Pages lie far apart, where the hardware's prefetcher cannot follow.
  static void prefetch(Product<Format>& p, const Word* upcoming, int rows) {
    p.upcoming = reinterpret_cast<const char*>(upcoming);
    p.upcoming_stride = p.step_stride * sizeof(Word) / row_tiles<Format>(rows);
  }

  void score(int page, int upcoming, int row, int rows) {
    Product<Format> p{};
    p.input = queries_ + row * width_;
    p.input_stride = width_;
    p.weights = task_.keys + page * task_.page_stride;
    p.vector_stride = kLanes;
    p.step_stride = kPageSize;
    p.output = scores_ + row * kPageSize;
    p.output_stride = kPageSize;
    p.steps = steps_for<Format>(task_.head_size);
    prefetch(p, task_.keys + upcoming * task_.page_stride, rows);
    multiply(p, rows, kPageVectors);
  }

  const float* bias_for(int page_index, int row) const {
    if (!task_.bias) return nullptr;
    const int reach = task_.bias_reach;
    const int distance = page_index * kPageSize - task_.tokens[row / task_.group].position;
    const size_t head = row % task_.group;
    return task_.bias + (2 * head + 1) * reach +
           least(greatest(distance, -reach), reach - kPageSize);
  }

  // Turns a row's scores into shares, relative to the highest score so far.
  UMBEL_INLINE void weigh(Slots slots, int row, const float* bias) {
    Floats scores[kPageVectors], top = splat(-kInfinity);
    UMBEL_UNROLL
    for (int v = 0; v < kPageVectors; v++) {
      scores[v] = load(scores_ + row * kPageSize + v * kLanes) * task_.scale;
      if (bias) scores[v] += load(bias + v * kLanes);
      if (slots.end - slots.first < kPageSize) {
        const Ints slot = lane_numbers() + v * kLanes;
        scores[v] =
            select((slot >= slots.first) & (slot < slots.end), scores[v], splat(-kInfinity));
      }
      top = larger(scores[v], top);
    }
    Floats total = load(totals_ + row * kLanes);
    if (any(top > peaks_[row])) {
      const float peak = max_lanes(top);
      const Floats fade = exponential(splat(peaks_[row] - peak));
      float* mixed = mixed_ + row * width_;
      for (size_t i = 0; i < width_; i += kLanes) store(mixed + i, load(mixed + i) * fade);
      total *= fade;
      peaks_[row] = peak;
    }
    const float peak = peaks_[row];
    Input* shares = shares_ + row * kPageSize;
    UMBEL_UNROLL
    for (int v = 0; v < kPageVectors; v++) {
      const Floats share = exponential(scores[v] - peak);
      Format::narrow(share, shares + v * kLanes, kLanes);
      total += share;
    }
    store(totals_ + row * kLanes, total);
  }

  // Adds the values, weighted by their shares. A hidden slot may hold a stale NaN, which a share of
  // zero would not cancel, so it is never multiplied.
  void mix(Slots slots, int upcoming, int row, int rows) {
    const Word* values = task_.values + slots.page * task_.page_stride;
    auto add_steps = [&](const Word* weights, int step, int steps) {
      Product<Format> p{};
      p.input = shares_ + row * kPageSize + step * Format::kTerms;
      p.input_stride = kPageSize;
      p.weights = weights;
      p.vector_stride = kLanes;
      p.initial = p.output = mixed_ + row * width_;
      p.step_stride = p.initial_stride = p.output_stride = width_;
      p.steps = steps;
      prefetch(p, task_.values + upcoming * task_.page_stride, rows);
      multiply(p, rows, width_ / kLanes);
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

  void finish() {
    for (size_t row = 0; row < rows_; row++) {
      float* output = task_.output + offset(row, task_.output_stride);
      const float scale = 1 / sum_lanes(load(totals_ + row * kLanes));
      for (int i = 0; i < task_.head_size; i++) output[i] = mixed_[row * width_ + i] * scale;
    }
  }

  const AttentionTask task_;
  const size_t rows_, width_;
  Input* queries_;  // [rows][width]
  float* mixed_;    // [rows][width]: the weighted sum of values so far
  float* scores_;   // [rows][kPageSize]
  Input* shares_;   // [rows][kPageSize]
  float* totals_;   // [rows][kLanes]: the sum of shares so far, lane by lane
  float* edge_;     // [width]: a step of values with its hidden half cleared
  float* peaks_;    // [rows]: the highest score so far
};

template <class Format>
void attend(const AttentionTask& task) {
  Attention<Format>(task).run();
}

}  // namespace
}  // namespace umbel
