// From rows as a file has them to vectors of columns. Each lane takes one row.
#pragma once

#include "kernels/vector.h"

namespace umbel {
namespace {

// A stretch of each row, padded with zeros.
template <int Bytes>
class Stretch {
 public:
  UMBEL_INLINE Stretch(const SourceRows& rows, size_t offset) {
    // Each 16 bytes of a row go to their quarter of a vector. Squares of four words are then
    // turned.
    for (int lane = 0; lane < kLanes; lane++) {
      const char* from = rows.data + lane * rows.bytes + offset;
      char padded[16 * kSquares];
      if (offset + sizeof padded > rows.bytes) {
        memset(padded, 0, sizeof padded);
        from = static_cast<char*>(memcpy(padded, from, rows.bytes - offset));
      }
      for (int i = 0; i < kSquares; i++) {
        memcpy(reinterpret_cast<char*>(&words_[4 * i + lane % 4]) + lane / 4 * 16, from + 16 * i,
               16);
      }
    }
    for (Words* w = words_; w < words_ + 4 * kSquares; w += 4) {
      const Words low[2] = {zip_low(w[0], w[2]), zip_low(w[1], w[3])};
      const Words high[2] = {zip_high(w[0], w[2]), zip_high(w[1], w[3])};
      w[0] = zip_low(low[0], low[1]), w[1] = zip_high(low[0], low[1]);
      w[2] = zip_low(high[0], high[1]), w[3] = zip_high(high[0], high[1]);
    }
  }

  // The four bytes at `offset` in each row.
  UMBEL_INLINE Words operator[](unsigned offset) const {
    const unsigned word = offset / 4, shift = offset % 4 * 8;
    return shift ? words_[word] >> shift | words_[word + 1] << (32 - shift) : words_[word];
  }

 private:
  static constexpr int kSquares = (Bytes + 15) / 16;
  Words words_[4 * kSquares];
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
