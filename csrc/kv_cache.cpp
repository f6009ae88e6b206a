#include "kv_cache.h"

#include <cstring>

namespace umbel {
namespace {

// Query rows that meet a page together. Their working state then stays in the L1 cache.
constexpr int kQueryRows = 48;

const PageKernels& page_kernels(const Cpu& cpu, Dtype dtype) {
  require(dtype == Dtype::kFloat32 || dtype == Dtype::kBfloat16, "a cache is float32 or bfloat16");
  return cpu.kernels.pages[static_cast<int>(dtype)];
}

// Cuts the tokens into runs of at most `limit` that start on the same page. Returns the cuts.
std::vector<int> cut_runs(const std::vector<Attender>& tokens, int limit) {
  std::vector<int> cuts{0};
  for (int first = 0, end = 0; first < static_cast<int>(tokens.size()); first = end) {
    while (end < static_cast<int>(tokens.size()) && *tokens[end].pages == *tokens[first].pages)
      end++;
    const size_t length = end - first, runs = divide_up(length, limit);
    for (size_t run = 1; run <= runs; run++) cuts.push_back(first + length * run / runs);
  }
  return cuts;
}

}  // namespace

KvLayout::KvLayout(const Cpu& cpu, const std::vector<std::pair<int, int>>& shapes, Dtype dtype)
    : kernels(page_kernels(cpu, dtype)) {
  require(!shapes.empty(), "a cache needs a layer");
  const PageKernels& plain = kPortable.pages[static_cast<int>(dtype)];
  for (const auto& [heads, size] : shapes) {
    const size_t row_width = checked_product(checked_size(heads), checked_size(size));
    const size_t value_width = round_up(size, kMaxLanes), key_words = kernels.key_words(size);
    const size_t head_words = key_words + kernels.value_words(value_width);
    layers.push_back({heads, size, checked_size(std::min<size_t>(row_width, kMaxSize + 1)),
                      value_width, key_words, head_words, page_words});
    page_words = checked_product(page_words + head_words * heads, 1);
    counted_bytes +=
        (plain.key_words(size) + plain.value_words(value_width)) * heads * sizeof(Word);
  }
}

KvCache::KvCache(const KvLayout& page_layout, int page_count)
    : layout(page_layout),
      pages(checked_size(page_count)),
      memory_(checked_product(layout.page_words * sizeof(Word), pages), true) {}

Word* KvCache::keys_of(size_t page, const KvLayer& layer, size_t head) const {
  return reinterpret_cast<Word*>(memory_.data()) + page * layout.page_words + layer.offset +
         head * layer.head_words;
}

void KvCache::copy_pages(Cpu& cpu, const std::vector<int>& copies) {
  require(copies.size() % 2 == 0, "a copy needs two pages");
  for (int page : copies) require(page >= 0 && page < pages, "a page is outside the pool");
  // Layer by layer, so that a page with several heirs is read from memory once.
  cpu.pool().run(copies.empty() ? 0 : layout.layers.size(), [&](int index, int) {
    const KvLayer& layer = layout.layers[index];
    const size_t bytes = layer.kv_heads * layer.head_words * sizeof(Word);
    for (size_t i = 0; i < copies.size(); i += 2) {
      memmove(keys_of(copies[i + 1], layer, 0), keys_of(copies[i], layer, 0), bytes);
    }
  });
}

void KvCache::write(Cpu& cpu, const Step& step, int index, Rows keys, Rows values) {
  const KvLayer& layer = layout.layer(index);
  const int rows = keys.count;
  const int chunk = std::min<int>(kPageSize, divide_up(rows, cpu.pool().size()));
  cpu.pool().run(divide_up(rows, chunk) * layer.kv_heads, [&](int task, int) {
    const size_t head = task % layer.kv_heads, offset = head * layer.head_size;
    const int first = task / layer.kv_heads * chunk;
    const auto slot_of = [&](int i) {
      const Attender& token = step.attenders(Sees::kPast)[i];
      Word* page = keys_of(token.pages[token.position / kPageSize], layer, head);
      return SlotTask{keys[token.row] + offset,
                      values[token.row] + offset,
                      page,
                      page + layer.key_words,
                      token.position % kPageSize,
                      layer.head_size,
                      static_cast<int>(layer.value_width)};
    };
    const int end = std::min(rows, first + chunk);
    for (int i = first; i < end; i++) {
      const SlotTask slot = slot_of(i), next = slot_of(std::min(i + 1, end - 1));
      if (i == first) layout.kernels.prefetch(slot);
      if (next.keys != slot.keys) layout.kernels.prefetch(next);
      layout.kernels.store(slot);
    }
  });
}

void KvCache::attend(Cpu& cpu, const Step& step, const AttentionSettings& settings, Rows queries,
                     Rows out) const {
  const KvLayer& layer = layout.layer(settings.layer);
  const int group = settings.group;
  std::vector<Attender> tokens = step.attenders(settings.sees);
  require(!tokens.empty(), "cross-attention needs sources");
  for (Attender& token : tokens) token.first = std::max(0, token.end - settings.window);

  // Long runs read a page fewest times, but every thread should get a few tasks.
  const int threads = cpu.pool().size();
  const size_t wanted_runs = threads == 1 ? 1 : divide_up(3 * threads, layer.kv_heads);
  const int limit = std::min(divide_up(kQueryRows, group), divide_up(tokens.size(), wanted_runs));
  const std::vector<int> cuts = cut_runs(tokens, limit);
  const int runs = cuts.size() - 1;

  const size_t floats = round_up(attention_scratch(limit * group, layer.value_width), kMaxLanes);
  float* scratch = cpu.scratch.reserve(checked_product(floats, threads));
  cpu.pool().run(runs * layer.kv_heads, [&](int task, int thread) {
    // Backwards, since a prompt's last tokens have the most to read.
    const int run = runs - 1 - task / layer.kv_heads, head = task % layer.kv_heads;
    const size_t offset = head * group * layer.head_size;
    const Word* keys = keys_of(0, layer, head);
    const size_t bias_offset = size_t{2} * head * group * settings.bias_reach;
    const float* bias = settings.bias.empty() ? nullptr : &settings.bias[bias_offset];
    layout.kernels.attend({&tokens[cuts[run]], cuts[run + 1] - cuts[run], group, layer.head_size,
                           static_cast<int>(layer.value_width), queries.data + offset,
                           out.data + offset, queries.stride, out.stride, keys,
                           keys + layer.key_words, layout.page_words, settings.scale, bias,
                           settings.bias_reach, scratch + thread * floats, settings.cap,
                           settings.sinks.empty() ? nullptr : &settings.sinks[head * group]});
  });
}

}  // namespace umbel
