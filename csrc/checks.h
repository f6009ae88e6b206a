// Argument checks. A failed one reaches Python as a ValueError.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace umbel {

// No dimension or position may exceed this, so the product of any two fits in a size_t.
constexpr int kMaxSize = 1 << 24;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline int checked_size(int size) {
  require(size >= 1 && size <= kMaxSize, "a size must be between 1 and 2^24");
  return size;
}

inline size_t checked_product(size_t a, size_t b) {
  size_t product;
  require(!__builtin_mul_overflow(a, b, &product) && product >> 56 == 0, "the size is too large");
  return product;
}

constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

}  // namespace umbel
