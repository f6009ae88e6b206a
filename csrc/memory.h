// Zeroed, aligned memory that costs nothing until it is touched.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "checks.h"

namespace umbel {

constexpr size_t kHugePage = 2 << 20;

class Mapping {
 public:
  Mapping(size_t bytes, bool huge_pages) : length_(bytes + (huge_pages ? kHugePage : 0)) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    base_ = mmap(nullptr, length_, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<char*>(base_);
    if (!huge_pages) return;
    data_ += -reinterpret_cast<uintptr_t>(base_) % kHugePage;
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes, MADV_HUGEPAGE);
#endif
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(base_, length_); }

  char* data() const { return data_; }

 private:
  size_t length_;
  void* base_;
  char* data_;
};

// Lays matrices end to end, so that those smaller than a huge page get huge pages too.
class Arena {
 public:
  // It takes address space so many bytes at a time.
  explicit Arena(size_t chunk = size_t{256} << 20) : chunk_(chunk) {}

  char* allocate(size_t bytes) {
    bytes = round_up(bytes, 64);
    if (bytes > left_) {
      const size_t size = std::max(bytes, chunk_);
      next_ = mappings_.emplace_back(std::make_unique<Mapping>(size, true))->data();
      left_ = size;
    }
    left_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  const size_t chunk_;
  std::vector<std::unique_ptr<Mapping>> mappings_;
  char* next_ = nullptr;
  size_t left_ = 0;
};

// Working memory. Growing it loses its contents.
class Scratch {
 public:
  template <class T = float>
  T* reserve(size_t count) {
    const size_t bytes = checked_product(std::max<size_t>(count, 1), sizeof(T));
    if (bytes > capacity_) {
      mapping_ = std::make_unique<Mapping>(2 * bytes, false);
      capacity_ = 2 * bytes;
    }
    return reinterpret_cast<T*>(mapping_->data());
  }

 private:
  std::unique_ptr<Mapping> mapping_;
  size_t capacity_ = 0;
};

}  // namespace umbel
