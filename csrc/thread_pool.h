// Threads that claim tasks from an atomic counter, spin briefly when there are none, then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace umbel {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool() { stop(); }

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(task, thread) for each task in [0, count), and returns when all are done. The caller
  // is thread 0. One call at a time; `body` must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    if (count > 1 && size() > 1) {
      share(count, &body, [](const void* context, int task, int thread) {
        (*static_cast<const Body*>(context))(task, thread);
      });
    } else {
      for (int task = 0; task < count; task++) body(task, 0);
    }
  }

 private:
  using Call = void (*)(const void* context, int task, int thread);

  void share(int count, const void* context, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  // The job is read only after claiming one of its tasks, when it cannot change. So the caller
  // waits for tasks and not for threads, and a thread that the system has set aside delays nobody.
  alignas(64) std::atomic<int> unclaimed_{0};
  Call call_ = nullptr;
  const void* context_ = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace umbel
