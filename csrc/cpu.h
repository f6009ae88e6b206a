// What the parts of one model share: its kernels, threads and memory.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "shares.h"
#include "thread_pool.h"

namespace umbel {

// The instruction sets that this machine can run, fastest first.
std::vector<const Kernels*> supported_kernels();

class Cpu {
 public:
  Cpu(const std::string& isa, int threads);
  ~Cpu();

  // To be held while using this or anything made with it.
  std::unique_lock<std::mutex> lock();

  ThreadPool& pool() { return *pool_; }

  // Calls body(row) for each row, on several threads if there is enough to repay them.
  template <class Body>
  void for_rows(int rows, int width, const Body& body) {
    const size_t count = rows, tasks = std::min(count, divide_up(count * width, 6144));
    share_out(tasks, [&](size_t task, int, bool) {
      for (size_t row = count * task / tasks; row < count * (task + 1) / tasks; row++) body(row);
    });
  }

  // Calls body(task, thread, whether it will probably go on to task + 1) for each task. A thread
  // gets the same stretch each time, so it finds the rows of the last operation in its cache.
  template <class Body>
  void share_out(int tasks, const Body& body) {
    if (tasks == 1) return body(0, 0, false);
    shares.deal(tasks);
    pool_->run(std::min(pool_->size(), tasks), [&](int, int thread) {
      shares.work(thread, [&](int task, bool goes_on) { body(task, thread, goes_on); });
    });
  }

  const Kernels& kernels;
  Arena weights;
  Scratch scratch;  // for the length of one operation
  Shares shares;    // likewise

 private:
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::unique_ptr<ThreadPool> pool_;
};

// A range of columns of a row-major buffer.
struct Rows {
  float* data;
  size_t stride;
  int count;
  float* operator[](size_t row) const { return data + row * stride; }

  // Whole blocks, and a cache line more to keep a tile's rows in different cache sets.
  static size_t stride_for(int width) { return round_up(checked_size(width), kMaxBlock) + 16; }
};

}  // namespace umbel
