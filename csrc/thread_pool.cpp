#include "thread_pool.h"

#include <chrono>

namespace umbel {
namespace {

// Long enough to bridge the Python between two steps.
constexpr std::chrono::microseconds kSpin{1000};

// Spins for a few microseconds, then offers the core to others. Returns whether `ready` held.
template <class Ready>
bool spin(Ready ready) {
  for (int i = 0; i < 256; i++) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; thread++) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::share(int count, const void* context, Call call) {
  call_ = call;
  context_ = context;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void ThreadPool::drain(int thread) {
  int done = 0;
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    call_(context_, count_ - left, thread);
    done++;
    left = unclaimed_;
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  const auto called = [&] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    drain(thread);
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    while (!spin(called)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      sleepers_++;
      // Any wake-up starts a new spin: this job may be gone, but the next is microseconds away.
      if (!called()) wake_.wait(lock);
      sleepers_--;
      break;
    }
  }
}

}  // namespace umbel
