// From rows as a file has them to vectors of columns. Each lane takes one row.
#pragma once

#include "kernels/vector.h"

namespace umbel {
namespace {

// The four bytes at `offset` in each row.
template <class Row>
UMBEL_INLINE Words column_of(const Row (&rows)[kLanes], int offset) {
  Words words{};
  UMBEL_UNROLL
  for (int lane = 0; lane < kLanes; lane++) {
    words[lane] = load<Word>(reinterpret_cast<const char*>(rows[lane]) + offset);
  }
  return words;
}

// A stretch of each row, padded with zeros. It is copied first, since rows that are a power of two
// apart would push each other out of the cache.
template <int Bytes>
class Stretch {
 public:
  UMBEL_INLINE Stretch(const SourceRows& rows, size_t offset) {
    for (int lane = 0; lane < kLanes; lane++) {
      const char* from = rows.data + lane * rows.bytes + offset;
      if (offset + Bytes <= rows.bytes) {
        memcpy(bytes_[lane], from, Bytes);
      } else {
        memset(bytes_[lane], 0, Bytes);
        memcpy(bytes_[lane], from, rows.bytes - offset);
      }
    }
  }

  UMBEL_INLINE Words operator[](int offset) const { return column_of(bytes_, offset); }

 private:
  char bytes_[kLanes][Bytes];
};

// Calls visit(index, words) for each word of the rows.
template <class Visit>
UMBEL_INLINE void for_words(const SourceRows& rows, Visit visit) {
  constexpr size_t kBytes = 256;
  for (size_t offset = 0; offset < rows.bytes; offset += kBytes) {
    const Stretch<kBytes> stretch(rows, offset);
    for (size_t i = 0; i < kBytes && offset + i < rows.bytes; i += sizeof(Word)) {
      visit((offset + i) / sizeof(Word), stretch[i]);
    }
  }
}

}  // namespace
}  // namespace umbel
