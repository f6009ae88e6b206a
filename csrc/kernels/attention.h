// Paged attention: an online softmax over each token's pages, in ascending order.
//
// Pages are the outer loop. Neighbouring tokens that see the same slots of the same page meet it
// together, as one matrix product, be they a prompt's tokens or branches of one prefix.
//
// `Pages` is a way to keep keys and values. For the rows of a visit, `score` fills
// [rows][kPageSize] at least where the slots are, and `mix` adds the values, weighted by such
// shares, to [rows][width].
#pragma once

#include "kernels/activations.h"
#include "kernels/visit.h"

namespace umbel {
namespace {

// What a token sees of the `index`th page of its sequence: nothing if `end` is 0.
inline Slots visible(const Attender& token, int index) {
  const int first = greatest(token.first - index * kPageSize, 0);
  const int end = least(token.end - index * kPageSize, kPageSize);
  return first < end ? Slots{token.pages[index], first, end} : Slots{};
}

template <class Pages>
class Attention {
 public:
  explicit Attention(const AttentionTask& task)
      : task_(task),
        rows_(task.token_count * task.group),
        width_(task.value_width),
        mixed_(task.scratch),
        scores_(mixed_ + rows_ * width_),
        totals_(scores_ + rows_ * kPageSize),
        peaks_(totals_ + rows_ * kMaxLanes),
        pages_(task, rows_, peaks_ + rows_ * kMaxLanes) {}

  void run() {
    begin();
    int first = task_.tokens[0].first, end = 0;
    for (int i = 0; i < task_.token_count; i++) {
      first = least(first, task_.tokens[i].first);
      end = greatest(end, task_.tokens[i].end);
    }
    // Each visit waits until the next is known, to prefetch its page.
    Visit waiting{};
    int waiting_index = 0;
    for (int index = first / kPageSize; index * kPageSize < end; index++) {
      for (int i = 0, next; i < task_.token_count; i = next) {
        const Slots slots = visible(task_.tokens[i], index);
        next = i + 1;
        while (next < task_.token_count && visible(task_.tokens[next], index) == slots) next++;
        if (slots.end == 0) continue;
        waiting.upcoming = slots;
        if (waiting.rows) pay(waiting, waiting_index);
        waiting = {slots, i * task_.group, (next - i) * task_.group, slots};
        waiting_index = index;
      }
    }
    pay(waiting, waiting_index);
    finish();
  }

 private:
  // Where a query row lies in the task's input or output.
  size_t offset(int row, size_t stride) const {
    return task_.tokens[row / task_.group].row * stride + row % task_.group * task_.head_size;
  }

  void begin() {
    for (size_t row = 0; row < rows_; row++) {
      pages_.set_query(row, task_.queries + offset(row, task_.query_stride));
      store(peaks_ + row * kLanes, splat(-kInfinity));
    }
    memset(mixed_, 0, rows_ * width_ * sizeof(float));
    memset(totals_, 0, rows_ * kLanes * sizeof(float));
  }

  __attribute__((noinline)) void pay(const Visit& visit, int page_index) {
    pages_.score(visit, scores_);
    for (int i = 0; i < visit.rows; i++) {
      const int row = visit.row + i;
      lower(visit.slots, row, bias_for(page_index, row), scores_ + i * kPageSize);
    }
    for (int i = 0; i < visit.rows; i++) weigh(visit.row + i, scores_ + i * kPageSize);
    pages_.mix(visit, scores_, mixed_ + visit.row * width_);
  }

  const float* bias_for(int page_index, int row) const {
    if (!task_.bias) return nullptr;
    const int reach = task_.bias_reach;
    const int distance = page_index * kPageSize - task_.tokens[row / task_.group].position;
    const size_t head = row % task_.group;
    return task_.bias + (2 * head + 1) * reach +
           least(greatest(distance, -reach), reach - kPageSize);
  }

  // Makes a row's scores relative to the highest so far.
  UMBEL_INLINE void lower(Slots slots, int row, const float* bias, float* raw) {
    Floats scores[kPageVectors], top = splat(-kInfinity);
    UMBEL_UNROLL
    for (int v = 0; v < kPageVectors; v++) {
      scores[v] = load(raw + v * kLanes) * task_.scale;
      if (task_.cap) scores[v] = capped(scores[v], task_.cap);
      if (bias) scores[v] += load(bias + v * kLanes);
      scores[v] = slots.mask(v, scores[v], -kInfinity);
      top = larger(scores[v], top);
    }
    Floats peak = load(peaks_ + row * kLanes);
    if (any(top > peak)) {
      const Floats higher = splat(max_lanes(top));
      if (peak[0] > -kInfinity) fade(row, exponential(peak - higher));
      store(peaks_ + row * kLanes, peak = higher);
    }
    UMBEL_UNROLL
    for (int v = 0; v < kPageVectors; v++) store(raw + v * kLanes, scores[v] - peak);
  }

  UMBEL_INLINE void fade(int row, Floats factor) {
    float* mixed = mixed_ + row * width_;
    for (size_t i = 0; i < width_; i += kLanes) store(mixed + i, load(mixed + i) * factor);
    store(totals_ + row * kLanes, load(totals_ + row * kLanes) * factor);
  }

  // Turns them into shares.
  UMBEL_INLINE void weigh(int row, float* scores) {
    Floats total = load(totals_ + row * kLanes);
    UMBEL_UNROLL
    for (int v = 0; v < kPageVectors; v++) {
      const Floats share = exponential(load(scores + v * kLanes));
      store(scores + v * kLanes, share);
      total += share;
    }
    store(totals_ + row * kLanes, total);
  }

  void finish() {
    for (size_t row = 0; row < rows_; row++) {
      float* output = task_.output + offset(row, task_.output_stride);
      const float* mixed = mixed_ + row * width_;
      float total = sum_lanes(load(totals_ + row * kLanes));
      if (task_.sinks) {
        const float above = task_.sinks[row % task_.group] - peaks_[row * kLanes];
        total += exponential(at_most(splat(above), 88))[0];
      }
      const float scale = 1 / total;
      for_vectors(task_.head_size,
                  [&](int i, int n) { store(output + i, load(mixed + i) * scale, n); });
    }
  }

  const AttentionTask& task_;
  const size_t rows_, width_;
  float* const mixed_;   // [rows][width]: the weighted sum of values so far
  float* const scores_;  // [rows of a visit][kPageSize], and then their shares
  float* const totals_;  // [rows][kLanes]: the sum of shares so far, lane by lane
  float* const peaks_;   // [rows][kLanes]: the highest score so far, in every lane
  Pages pages_;
};

template <class Pages>
void attend(const AttentionTask& task) {
  Attention<Pages>(task).run();
}

}  // namespace
}  // namespace umbel
