// Searches for the highest values in a row of logits.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>

#include "checks.h"
#include "kernels/kernels.h"

namespace umbel {

// A row, with the highest value of each block, so that a search can pass over most of them.
class Ranking {
 public:
  // Floats of scratch for a row.
  static size_t scratch_for(int size) { return 2 * divide_up(size, kBlock); }

  Ranking(const Kernels& kernels, const float* row, int row_size, float* scratch)
      : x(row),
        size(row_size),
        kernels_(kernels),
        blocks_(divide_up(size, kBlock)),
        peaks_(scratch) {
    for (int block = 0; block < blocks_; block++) {
      peaks_[block] = kernels.maximum(x + block * kBlock, end_of(block) - block * kBlock);
    }
  }

  float peak() const { return kernels_.maximum(peaks_, blocks_); }

  // The order of tokens: likeliest first, then lowest id.
  auto before() const {
    return [x = x](int a, int b) { return x[a] > x[b] || (x[a] == x[b] && a < b); };
  }

  // Calls visit(id) in order, for each token that reaches `bar`. That may raise the bar.
  template <class Visit>
  void for_reaching(const float& bar, Visit visit) const {
    for (int block = 0; block < blocks_; block++) {
      if (peaks_[block] < bar) continue;
      const int end = end_of(block);
      for (int id = block * kBlock; (id = kernels_.find(x, bar, id, end)) < end; id++) visit(id);
    }
  }

  int first() const {
    const float top = peak();
    return kernels_.find(x, top, kernels_.find(peaks_, top, 0, blocks_) * kBlock, size);
  }

  // Puts the first `k` tokens in `ids`, the last of them at the end and the rest in any order.
  void find_top(int k, int* ids) const {
    constexpr int kSlack = 64;
    int count = 0;
    float bar = least_of_top(k);  // what a later token must reach
    const auto prune = [&] {
      std::nth_element(ids, ids + k - 1, ids + count, before());
      bar = std::max(bar, std::nextafter(x[ids[k - 1]], INFINITY));
      count = k;
    };
    for (; count < k; count++) ids[count] = count;
    for_reaching(bar, [&](int id) {
      if (id >= k) ids[count++] = id;
      if (count == 2 * k + kSlack) prune();
    });
    prune();
  }

  void sort_top(int k, int* ids) const {
    find_top(k, ids);
    std::sort(ids, ids + k, before());
  }

  const float* const x;
  const int size;

 private:
  static constexpr int kBlock = 128;

  int end_of(int block) const { return std::min(size, (block + 1) * kBlock); }

  // A bound: the peaks of `k` blocks are `k` tokens.
  float least_of_top(int k) const {
    if (k > blocks_) return -FLT_MAX;
    float* peaks = std::copy_n(peaks_, blocks_, peaks_ + blocks_) - blocks_;
    std::nth_element(peaks, peaks + k - 1, peaks + blocks_, std::greater());
    return std::max(peaks[k - 1], -FLT_MAX);
  }

  const Kernels& kernels_;
  const int blocks_;
  float* const peaks_;  // [blocks], and as much again to sort them in
};

}  // namespace umbel
