// One batch, checked and laid out in rows. protocols.py gives the meaning of each field.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/kernels.h"

namespace umbel {

struct PageTables {
  std::vector<int> lengths, pages, starts;
};

struct StateSlots {
  std::vector<int> reads, writes;
};

class Adapter;

// The rows [first, end) have this adapter.
struct AdapterRows {
  std::shared_ptr<const Adapter> adapter;
  int first, end;
};

struct Batch {
  std::vector<int> tokens, starts;
  PageTables tables;
  std::optional<PageTables> sources;
  std::vector<int> logit_rows;
  std::vector<int> copies;  // from page and to page, in turn
  std::optional<StateSlots> states = {};
  std::vector<AdapterRows> adapters = {};  // in the order of their rows
};

// What a token attends to: its sequence up to itself, all of that, or its source.
enum class Sees { kPast, kAll, kSource };

struct Step {
  // `batch` must outlive the step.
  Step(const Batch& batch, int page_count, int slot_count = 0);

  // One for each row, with those that share pages next to each other.
  const std::vector<Attender>& attenders(Sees sees) const {
    return attenders_[static_cast<int>(sees)];
  }

  // Of a buffer that has all the rows, or only the selected ones.
  const std::vector<AdapterRows>& adapters(bool of_selected) const {
    return of_selected ? selected_adapters_ : adapters_;
  }

  const std::vector<int>& tokens;    // [rows]
  std::vector<int> positions;        // [rows]
  const std::vector<int>& selected;  // the rows that need logits
  const std::vector<int>& starts;    // [sequences + 1]: of each one's rows
  std::vector<int> owners;           // [rows]: the sequence
  const std::optional<StateSlots>& states;

 private:
  std::vector<Attender> attenders_[3];
  const std::vector<AdapterRows>& adapters_;
  std::vector<AdapterRows> selected_adapters_;
};

}  // namespace umbel
