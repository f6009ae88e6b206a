// The pool of KV pages, and attention over it.
//
// A page is [layers][kv_heads][keys | values], contiguous, so that it is copied in one piece and
// unused pages take no memory. The kernels lay out the keys and values.
#pragma once

#include <memory>

#include "cpu.h"
#include "step.h"

namespace umbel {

// One layer's part of a page.
struct KvLayer {
  int kv_heads, head_size;
  int row_width;  // of one token's keys
  size_t value_width, key_words, head_words;
  size_t offset;  // in words, from the start of the page
};

struct KvLayout {
  // `shapes` has each layer's KV heads, and their size.
  KvLayout(const Cpu& cpu, const std::vector<std::pair<int, int>>& shapes, Dtype dtype);

  const KvLayer& layer(int index) const {
    require(static_cast<size_t>(index) < layers.size(), "there is no such layer");
    return layers[index];
  }

  const PageKernels& kernels;
  std::vector<KvLayer> layers;
  size_t page_words = 0;
  // A page's keys and values without their scales, so that a limit holds as many on every CPU.
  size_t counted_bytes = 0;
};

struct AttentionSettings {
  int layer, group;  // `group` query heads share each KV head
  float scale;
  Sees sees;
  int window;               // a token sees at most so many positions, counted from the last
  std::vector<float> bias;  // empty, or [heads][2 * bias_reach]: see AttentionTask
  int bias_reach;
  float cap = 0;
  std::vector<float> sinks = {};  // empty, or [heads]
};

class KvCache {
 public:
  KvCache(const KvLayout& layout, int pages);

  // Copies pages, in order. `copies` has a page to read and one to write, in turn.
  void copy_pages(Cpu& cpu, const std::vector<int>& copies);

  // Writes the step's keys and values, each [rows][kv_heads * head_size].
  void write(Cpu& cpu, const Step& step, int index, Rows keys, Rows values);

  void attend(Cpu& cpu, const Step& step, const AttentionSettings& settings, Rows queries,
              Rows out) const;

  const KvLayout layout;
  const int pages;

 private:
  Word* keys_of(size_t page, const KvLayer& layer, size_t head) const;

  Mapping memory_;
};

}  // namespace umbel
