// The pool of KV pages, and attention over it.
//
// A page is [layers][kv_heads][keys | values], contiguous, so that it is copied in one piece and
// unused pages take no memory. The kernels lay out the keys and values.
#pragma once

#include <memory>

#include "cpu.h"
#include "step.h"

namespace umbel {

using Copies = std::vector<std::pair<int, int>>;

struct KvLayout {
  KvLayout(const Cpu& cpu, int layers, int kv_heads, int head_size, Dtype dtype);

  int layers, kv_heads, head_size;
  int row_width;  // of one token's keys
  const PageKernels& kernels;
  size_t value_width, key_words, head_words, page_words;
  // A page's keys and values without their scales, so that a limit holds as many on every CPU.
  size_t counted_bytes;
};

struct AttentionSettings {
  int layer, group;  // `group` query heads share each KV head
  float scale;
  Sees sees;
  int window;               // a token sees at most so many positions, counted from the last
  std::vector<float> bias;  // empty, or [heads][2 * bias_reach]: see AttentionTask
  int bias_reach;
};

class KvCache {
 public:
  KvCache(const KvLayout& layout, int pages);

  // Copies pages, in order: (from, to).
  void copy_pages(Cpu& cpu, const Copies& copies);

  // Writes the step's keys and values, each [rows][kv_heads * head_size].
  void write(Cpu& cpu, const Step& step, int layer, Rows keys, Rows values);

  void attend(Cpu& cpu, const Step& step, const AttentionSettings& settings, Rows queries,
              Rows out) const;

  const KvLayout layout;
  const int pages;

 private:
  Word* keys_of(size_t page, size_t layer, size_t head) const;

  Mapping memory_;
};

}  // namespace umbel
