// One meeting of query rows with a KV page.
#pragma once

#include "kernels/vector.h"

namespace umbel {
namespace {

constexpr int kPageVectors = kPageSize / kLanes;

// The slots [first, end) of a page.
struct Slots {
  int page, first, end;
  bool operator==(const Slots& o) const {
    return page == o.page && first == o.first && end == o.end;
  }
  int vectors() const { return (end + kLanes - 1) / kLanes; }
  // `shown` in the lanes of the page's `vector`th vector that are among these, else `hidden`.
  UMBEL_INLINE Floats mask(int vector, Floats shown, float hidden) const {
    if (end - first == kPageSize) return shown;
    const Ints slot = lane_numbers() + vector * kLanes;
    return select((slot >= first) & (slot < end), shown, splat(hidden));
  }
};

// A page's keys lie in vectors of slots: [kPageVectors][words][kLanes]. So a key is spread over few
// cache lines, and the first slots can be read without the rest.
UMBEL_INLINE Word* key_column(const SlotTask& task, size_t words) {
  return task.keys + task.slot / kLanes * words * kLanes + task.slot % kLanes;
}

struct Visit {
  Slots slots;
  int row, rows;
  Slots upcoming;  // to prefetch: pages lie far apart, where the hardware cannot follow
};

}  // namespace
}  // namespace umbel
