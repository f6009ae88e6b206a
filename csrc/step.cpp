#include "step.h"

#include <algorithm>

#include "checks.h"

namespace umbel {

Step::Step(const std::vector<Span>& spans, std::vector<int> selected_rows, int page_count)
    : selected(std::move(selected_rows)) {
  std::vector<std::pair<const Span*, int>> sorted;  // each span, and its first row
  for (const Span& span : spans) {
    const auto& [new_tokens, start, pages] = span;
    require(start >= 0 && start + new_tokens.size() <= kMaxSize, "a position is out of range");
    require(start + new_tokens.size() <= pages.size() * kPageSize, "a page table is too short");
    for (int page : pages) require(page >= 0 && page < page_count, "a page is outside the pool");
    sorted.emplace_back(&span, tokens.size());
    tokens.insert(tokens.end(), new_tokens.begin(), new_tokens.end());
    for (size_t i = 0; i < new_tokens.size(); i++) positions.push_back(start + i);
    require(tokens.size() <= kMaxSize && selected.size() <= kMaxSize, "the batch is too large");
  }
  for (size_t row : selected) require(row < tokens.size(), "a selected row is outside the batch");

  // Ordering by page table puts the branches of every subtree side by side.
  std::sort(sorted.begin(), sorted.end(), [](const auto& a, const auto& b) {
    return std::get<2>(*a.first) < std::get<2>(*b.first);
  });
  for (const auto& [span, first_row] : sorted) {
    const auto& [new_tokens, start, pages] = *span;
    for (int i = 0; i < static_cast<int>(new_tokens.size()); i++) {
      attenders.push_back({first_row + i, 0, start + i + 1, pages.data()});
    }
  }
}

}  // namespace umbel
