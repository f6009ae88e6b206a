// One batch, checked and laid out in rows.
#pragma once

#include <tuple>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace umbel {

// New tokens of one sequence, the position of the first, and the sequence's page table.
using Span = std::tuple<std::vector<int>, int, std::vector<int>>;
// The length and the page table of the encoder's input for one sequence.
using Source = std::pair<int, std::vector<int>>;

// What a token attends to: its sequence up to itself, all of that, or its source.
enum class Sees { kPast, kAll, kSource };

struct Step {
  // `spans` and `sources` must outlive the step. There is a source for each span, or for none.
  Step(const std::vector<Span>& spans, const std::vector<Source>& sources,
       std::vector<int> selected, int page_count);

  // One for each row, with those that share pages next to each other.
  const std::vector<Attender>& attenders(Sees sees) const {
    return attenders_[static_cast<int>(sees)];
  }

  std::vector<int> tokens, positions;  // [rows]
  std::vector<int> selected;           // the rows that need logits

 private:
  std::vector<Attender> attenders_[3];
};

}  // namespace umbel
