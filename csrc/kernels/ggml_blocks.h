// Reads GGML's blocks into the quantised layout. Only bits are moved: no value changes.
#pragma once

#include "kernels/quantised_layout.h"
#include "kernels/transposing.h"

namespace umbel {
namespace {

// Each of these reads a run's `kBytes` of the file. `scales` gives a word of the layout's scales,
// and `quad` some codes of group g.

// A block for each group: its scale, perhaps its offset, the codes' fifth bits, and the rest.
template <int ScaleBytes, int Bits>
struct SmallBlocks {
  static constexpr int kTerms = kGroup, kBlockBytes = ScaleBytes + 4 * Bits,
                       kBytes = kRunGroups * kBlockBytes;

  static UMBEL_INLINE Words scales(const Stretch<kBytes>& run, int word) {
    constexpr int kInWord = 4 / ScaleBytes;
    Words all{};
    for (int i = 0; i < kInWord; i++) {
      const Words own = run[(word * kInWord + i) * kBlockBytes] & ~0u >> (32 - 8 * ScaleBytes);
      all |= own << 8 * ScaleBytes * i;
    }
    return all;
  }

  static UMBEL_INLINE Words quad(const Stretch<kBytes>& run, int g, int j) {
    const int start = g * kBlockBytes + ScaleBytes;
    if (Bits == 8) return run[start + 4 * j] ^ kWeightOffset * kEachByte;
    // The low nibbles are the first 16 terms.
    const Words low = run[start + 4 * (Bits - 4) + j % 4 * 4] >> j / 4 * 4 & 15 * kEachByte;
    if (Bits == 4) return low;
    return low | ((run[start] >> 4 * j & 15) * 0x00204081 & kEachByte) << 4;  // a bit to each byte
  }
};

// Q4_K and Q5_K: the scales, a fifth bit of each group in each byte, and two groups' nibbles at
// once.
template <int Bits>
struct OffsetBlocks {
  static constexpr int kTerms = 256, kBlockBytes = 16 + 32 * Bits, kBytes = kBlockBytes;

  static UMBEL_INLINE Words scales(const Stretch<kBytes>& run, int word) { return run[4 * word]; }

  static UMBEL_INLINE Words quad(const Stretch<kBytes>& run, int g, int j) {
    const Words low = run[kBytes - 128 + g / 2 * 32 + 4 * j] >> g % 2 * 4 & 15 * kEachByte;
    return Bits == 4 ? low : low | (run[16 + 4 * j] >> g & kEachByte) << 4;
  }
};

// Q6_K: nibbles, pairs of high bits, and the scales. Four groups share 64 and 32 bytes of the first
// two.
struct SixBitBlocks {
  static constexpr int kTerms = 256, kBlockBytes = 210, kBytes = kBlockBytes;

  static UMBEL_INLINE Words scales(const Stretch<kBytes>& run, int word) {
    return word < 4 ? run[192 + 4 * word] : run[kBytes - 4] >> 16;
  }

  static UMBEL_INLINE Words quad(const Stretch<kBytes>& run, int g, int j) {
    const Words low = run[g / 4 * 64 + g % 2 * 32 + 4 * j] >> g % 4 / 2 * 4 & 15 * kEachByte;
    return low | (run[128 + g / 4 * 32 + 4 * j] >> g % 4 * 2 & 3 * kEachByte) << 4;
  }
};

template <class Layout, class Blocks>
void pack_blocks(const SourceRows& rows, int width, Word* words) {
  for (size_t offset = 0; width > 0; width -= kRunGroups * kGroup, offset += Blocks::kBytes) {
    const Stretch<Blocks::kBytes> run(rows, offset);
    const int groups = least(width / kGroup, kRunGroups);
    for (int word = 0; word < Layout::Scales::words(groups); word++, words += kLanes) {
      store(words, Blocks::scales(run, word));
    }
    for (int g = 0; g < groups; g++, words += Layout::Codes::kWords * kLanes) {
      Quads quads;
      UMBEL_UNROLL
      for (int j = 0; j < kQuads; j++) quads[j] = Blocks::quad(run, g, j);
      Layout::Codes::put(quads, words);
    }
  }
}

}  // namespace
}  // namespace umbel
