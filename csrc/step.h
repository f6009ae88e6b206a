// One batch, checked and laid out in rows.
#pragma once

#include <tuple>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace umbel {

// New tokens of one sequence, the position of the first, and the sequence's page table.
using Span = std::tuple<std::vector<int>, int, std::vector<int>>;

struct Step {
  // `spans` must outlive the step.
  Step(const std::vector<Span>& spans, std::vector<int> selected, int page_count);

  std::vector<int> tokens, positions;  // [rows]
  std::vector<int> selected;           // the rows that need logits
  std::vector<Attender> attenders;     // [rows], those that share pages next to each other
};

}  // namespace umbel
