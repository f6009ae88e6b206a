// The pool of KV pages, and attention over it.
//
// A page is [layers][kv_heads][keys | values], contiguous, so that it is copied in one piece and
// unused pages take no memory. Keys and values are laid out as the weights of their products:
//   keys    [steps over head_size][kPageSize] words
//   values  [steps over kPageSize][value_width] words
#pragma once

#include <memory>

#include "cpu.h"
#include "step.h"

namespace umbel {

struct KvLayout {
  KvLayout(int layers, int kv_heads, int head_size, Dtype dtype);

  int layers, kv_heads, head_size;
  Dtype dtype;
  size_t value_width, key_words, head_words, page_words;
};

class KvCache {
 public:
  KvCache(const KvLayout& layout, int pages);

  void copy_page(int from, int to);

  // Writes the step's keys and values, each [rows][kv_heads * head_size].
  void write(Cpu& cpu, const Step& step, int layer, Rows keys, Rows values);

  // Causal attention of `group` query heads per KV head, over the last `window` positions.
  void attend(Cpu& cpu, const Step& step, int layer, Rows queries, int group, float scale,
              int window, Rows out) const;

  const KvLayout layout;
  const int pages;

 private:
  Word* keys_of(size_t page, size_t layer, size_t head) const;

  Mapping memory_;
};

}  // namespace umbel
