// Splits a run of tasks so that each thread streams through one stretch of memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace umbel {

// A thread takes its own share from the front. Then it helps the others, from the back.
class Shares {
 public:
  explicit Shares(int threads) : shares_(threads) {}

  int first_of(int thread, int tasks) const { return int64_t{tasks} * thread / shares_.size(); }

  void deal(int tasks) {
    for (size_t i = 0; i < shares_.size(); i++) {
      shares_[i].left.store({first_of(i, tasks), first_of(i + 1, tasks)}, kOrder);
    }
  }

  // Calls body(task, whether this thread will probably go on to task + 1) until none is left.
  template <class Body>
  void work(int thread, const Body& body) {
    for (size_t turn = 0; turn < shares_.size(); turn++) {
      std::atomic<Range>& left = shares_[(thread + turn) % shares_.size()].left;
      for (Range range = left.load(kOrder); range.first < range.end;) {
        const Range rest{range.first + (turn == 0), range.end - (turn > 0)};
        if (!left.compare_exchange_weak(range, rest, kOrder)) continue;
        body(turn == 0 ? range.first : rest.end, turn == 0 && rest.first < rest.end);
        range = left.load(kOrder);
      }
    }
  }

 private:
  static constexpr auto kOrder = std::memory_order_relaxed;  // the pool orders the tasks' effects
  struct alignas(8) Range {
    int first, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> left;
  };
  std::vector<Share> shares_;
};

}  // namespace umbel
