#include "step.h"

#include <algorithm>
#include <numeric>

#include "checks.h"

namespace umbel {
namespace {

void check_starts(const std::vector<int>& starts, size_t sequences, size_t total) {
  require(starts.size() == sequences + 1 && starts.front() == 0 &&
              static_cast<size_t>(starts.back()) == total &&
              std::is_sorted(starts.begin(), starts.end()),
          "the starts do not match the sequences");
}

void check_tables(const PageTables& tables, size_t sequences, int page_count) {
  const auto& [lengths, pages, starts] = tables;
  require(lengths.size() == sequences, "each sequence needs its source");
  check_starts(starts, sequences, pages.size());
  for (size_t i = 0; i < sequences; i++) {
    require(lengths[i] >= 0 && lengths[i] <= kMaxSize, "a position is out of range");
    require(divide_up(lengths[i], kPageSize) <= static_cast<size_t>(starts[i + 1] - starts[i]),
            "a page table is too short");
  }
  unsigned highest = 0;
  for (unsigned page : pages) highest = std::max(highest, page);
  require(highest < static_cast<unsigned>(page_count), "a page is outside the pool");
}

void check_slots(const StateSlots& states, size_t sequences, size_t rows, int slot_count) {
  require(states.reads.size() == sequences && states.writes.size() == rows,
          "the states do not match the batch");
  for (const std::vector<int>* slots : {&states.reads, &states.writes}) {
    for (int slot : *slots) require(slot >= -1 && slot < slot_count, "a slot is outside the pool");
  }
}

void check_adapters(const std::vector<AdapterRows>& adapters, int rows) {
  int before = 0;
  for (const auto& [adapter, first, end] : adapters) {
    require(adapter && before <= first && first < end && end <= rows,
            "the adapters do not match the batch");
    before = end;
  }
}

// The same runs, counted among the selected rows.
std::vector<AdapterRows> select_adapters(const std::vector<AdapterRows>& adapters,
                                         const std::vector<int>& selected) {
  if (adapters.empty()) return {};
  require(std::is_sorted(selected.begin(), selected.end()), "adapters need the rows in order");
  const auto place = [&](int row) -> int {
    return std::lower_bound(selected.begin(), selected.end(), row) - selected.begin();
  };
  std::vector<AdapterRows> runs;
  for (const auto& [adapter, first, end] : adapters) {
    if (place(first) < place(end)) runs.push_back({adapter, place(first), place(end)});
  }
  return runs;
}

// The order of two sequences' page tables: negative, 0 or positive.
int compare(const PageTables& tables, int a, int b) {
  const int *pages = tables.pages.data(), *starts = tables.starts.data();
  const int *a_end = pages + starts[a + 1], *b_end = pages + starts[b + 1];
  const auto [in_a, in_b] = std::mismatch(pages + starts[a], a_end, pages + starts[b], b_end);
  return (in_a == a_end ? -1 : *in_a) - (in_b == b_end ? -1 : *in_b);
}

}  // namespace

Step::Step(const Batch& batch, int page_count, int slot_count)
    : tokens(batch.tokens),
      selected(batch.logit_rows),
      starts(batch.starts),
      states(batch.states),
      adapters_(batch.adapters) {
  const auto& [lengths, pages, page_starts] = batch.tables;
  const auto& sources = batch.sources;
  const size_t count = lengths.size();
  require(tokens.size() <= kMaxSize && selected.size() <= kMaxSize, "the batch is too large");
  check_starts(starts, count, tokens.size());
  check_tables(batch.tables, count, page_count);
  if (sources) check_tables(*sources, count, page_count);
  for (size_t row : selected) require(row < tokens.size(), "a selected row is outside the batch");
  require(states.has_value() == (slot_count > 0), "just the recurrent models take states");
  if (states) check_slots(*states, count, tokens.size(), slot_count);
  check_adapters(adapters_, tokens.size());
  selected_adapters_ = select_adapters(adapters_, selected);

  // Ordering by page table puts the branches of every subtree side by side.
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    const int by_source = sources ? compare(*sources, a, b) : 0;
    return (by_source ? by_source : compare(batch.tables, a, b)) < 0;
  });
  positions.resize(tokens.size());
  owners.resize(tokens.size());
  auto& [past, all, source] = attenders_;
  for (int i : order) {
    require(lengths[i] >= starts[i + 1] - starts[i], "a position is out of range");
    const int* table = pages.data() + page_starts[i];
    for (int row = starts[i]; row < starts[i + 1]; row++) {
      const int position = positions[row] = lengths[i] - (starts[i + 1] - row);
      owners[row] = i;
      past.push_back({row, position, 0, position + 1, table});
      all.push_back({row, position, 0, lengths[i], table});
      if (!sources) continue;
      source.push_back({row, position, 0, checked_size(sources->lengths[i]),
                        sources->pages.data() + sources->starts[i]});
    }
  }
}

}  // namespace umbel
