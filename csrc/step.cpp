#include "step.h"

#include <algorithm>
#include <numeric>

#include "checks.h"

namespace umbel {
namespace {

void check_pages(const std::vector<int>& pages, size_t tokens, int page_count) {
  require(tokens <= pages.size() * kPageSize, "a page table is too short");
  for (int page : pages) require(page >= 0 && page < page_count, "a page is outside the pool");
}

}  // namespace

Step::Step(const std::vector<Span>& spans, const std::vector<Source>& sources,
           std::vector<int> selected_rows, int page_count)
    : selected(std::move(selected_rows)) {
  std::vector<int> first_rows;
  for (const auto& [new_tokens, start, pages] : spans) {
    require(start >= 0 && start + new_tokens.size() <= kMaxSize, "a position is out of range");
    check_pages(pages, start + new_tokens.size(), page_count);
    first_rows.push_back(tokens.size());
    tokens.insert(tokens.end(), new_tokens.begin(), new_tokens.end());
    for (size_t i = 0; i < new_tokens.size(); i++) positions.push_back(start + i);
    require(tokens.size() <= kMaxSize && selected.size() <= kMaxSize, "the batch is too large");
  }
  for (size_t row : selected) require(row < tokens.size(), "a selected row is outside the batch");
  require(sources.empty() || sources.size() == spans.size(), "each span needs a source");
  for (const auto& [length, pages] : sources) check_pages(pages, checked_size(length), page_count);

  // Ordering by page table puts the branches of every subtree side by side.
  std::vector<int> order(spans.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    if (!sources.empty() && sources[a] != sources[b]) return sources[a] < sources[b];
    return std::get<2>(spans[a]) < std::get<2>(spans[b]);
  });
  auto& [past, all, source] = attenders_;
  for (int span : order) {
    const auto& [new_tokens, start, pages] = spans[span];
    const int end = start + new_tokens.size();
    for (int position = start, row = first_rows[span]; position < end; position++, row++) {
      past.push_back({row, position, 0, position + 1, pages.data()});
      all.push_back({row, position, 0, end, pages.data()});
      if (sources.empty()) continue;
      source.push_back({row, position, 0, sources[span].first, sources[span].second.data()});
    }
  }
}

}  // namespace umbel
