// KV pages of 16-bit integers, with a scale for each key and each value:
//   keys    [kPageVectors][a scale, then pairs over head_size][kLanes] words
//   values  [kPageSize] scales, then [pairs over kPageSize][value_width] words
#pragma once

#include "kernels/fixed_tile.h"
#include "kernels/visit.h"

namespace umbel {
namespace {

class FixedPages {
 public:
  static size_t key_words(size_t head_size) { return key_depth(head_size) * kPageSize; }
  static size_t value_words(size_t width) { return kPageSize + kPageSize / 2 * width; }

  static void prefetch_slot(const SlotTask& task) {
    const size_t depth = key_depth(task.head_size), width = task.value_width;
    prefetch_to_write(key_column(task, depth), depth * kLanes);
    prefetch_to_write(task.values + task.slot, 1);
    prefetch_to_write(task.values + kPageSize + task.slot / 2 * width, width);
  }

  static void store_slot(const SlotTask& task) {
    const int size = task.head_size, slot = task.slot;
    const float key_scale = scale_for(task.key, size, kInputLength);
    const float value_scale = scale_for(task.value, size, kInputLength);
    Word* key = key_column(task, key_depth(size));
    *key = load<Word>(&key_scale);
    task.values[slot] = load<Word>(&value_scale);
    Word* value = task.values + kPageSize + size_t{1} * slot / 2 * task.value_width;
    for (int first = 0; first < size; first += kRun) {
      const int count = least(size - first, kRun);
      int16_t terms[kRun];
      round_run(task.key + first, count, key_scale, terms);
      for (int i = 0; i < count; i += 2) *(key += kLanes) = load<Word>(terms + i);
      round_run(task.value + first, count, value_scale, terms);
      for (int i = 0; i < count; i++) put_half(*value++, slot % 2, terms[i]);
    }
  }

  FixedPages(const AttentionTask& task, size_t rows, float* scratch)
      : task_(task),
        rows_(rows),
        queries_(reinterpret_cast<Term*>(scratch)),
        shares_(reinterpret_cast<Term*>(scratch + rows * task.value_width)),
        query_scales_(reinterpret_cast<float*>(shares_ + rows * kPageSize)),
        share_scales_(query_scales_ + rows) {}

  void set_query(size_t row, const float* query) {
    query_scales_[row] = scale_for(query, task_.head_size, kInputLength);
    for (int i = 0; i < task_.head_size; i += kPiece) {
      round_run(query + i, least(task_.head_size - i, kPiece), query_scales_[row],
                queries_ + i * rows_ + row * kPiece);
    }
  }

  void score(const Visit& visit, float* scores) {
    const Word* keys = task_.keys + visit.slots.page * task_.page_stride;
    const size_t stride = key_depth(task_.head_size) * kLanes;
    const float* scales = query_scales_ + visit.row;
    const Word* upcoming = task_.keys + visit.upcoming.page * task_.page_stride;
    product<least(kVectors, kPageVectors)>(
        {queries_ + visit.row * kPiece, rows_ * kPiece, visit.rows},
        {keys + kLanes, stride, kLanes, visit.slots.vectors(), steps_for<Fixed>(task_.head_size)},
        {upcoming, visit.upcoming.vectors() * stride}, [=](int row, int vector, Floats sum) {
          const Floats score = sum * load(keys + vector * stride) * scales[row];
          store(scores + row * kPageSize + vector * kLanes, score);
        });
  }

  // A hidden slot's share is the integer 0, which cancels whatever the slot holds.
  void mix(const Visit& visit, float* shares, float* mixed) {
    const Word* values = task_.values + visit.slots.page * task_.page_stride;
    const Slots slots = visit.slots;
    for (int row = 0; row < visit.rows; row++) {
      float* scaled = shares + row * kPageSize;
      Floats sum = splat(0x1p-110f);
      UMBEL_UNROLL
      for (int v = 0; v < kPageVectors; v++) {
        const Floats share = load(scaled + v * kLanes) * load(values + v * kLanes);
        store(scaled + v * kLanes, slots.mask(v, share, 0));
        sum += load(scaled + v * kLanes);
      }
      // The sum of the shares bounds that of their products.
      share_scales_[row] = sum_lanes(sum) * (1 / kInputLength);
    }
    for (int row = 0; row < visit.rows; row++) {
      round_run(shares + row * kPageSize, kPageSize, share_scales_[row], shares_ + row * kPageSize);
    }
    const Word* upcoming = task_.values + visit.upcoming.page * task_.page_stride;
    const float* scales = share_scales_;
    const size_t width = task_.value_width;
    product<kVectors>(
        {shares_, 0, visit.rows},
        {values + kPageSize, kLanes, width, task_.value_width / kLanes,
         steps_for<Fixed>(visit.slots.end)},
        {upcoming, kPageSize + steps_for<Fixed>(visit.upcoming.end) * Fixed::kWords * width},
        [=](int row, int vector, Floats sum) {
          float* at = mixed + row * width + vector * kLanes;
          store(at, multiply_add(sum, splat(scales[row]), load(at)));
        });
  }

 private:
  using Term = int16_t __attribute__((may_alias));
  // Wide tiles, since a page is often met by the few heads of one token.
  static constexpr int kVectors = 4, kSums = kTileRows * kTileVectors;

  // Rows are cut into pieces, so that a tile finds its terms at fixed offsets from one pointer.
  static constexpr int kPiece = kPageSize, kPieceSteps = kPiece / Fixed::kTerms;

  static size_t key_depth(size_t head_size) {
    return 1 + steps_for<Fixed>(head_size) * Fixed::kWords;
  }

  struct Left {
    const int16_t* terms;  // [pieces][rows][kPiece]
    size_t piece_stride;
    int rows;
  };
  struct Right {
    const Word* words;
    size_t vector_stride, word_stride;
    int vectors, steps;
  };
  struct Stretch {
    const Word* first;
    size_t words;
  };

  // Calls use(row, vector, sums) for all of left * right, and prefetches `upcoming` meanwhile.
  template <int Widest, class Use>
  static UMBEL_INLINE void product(Left left, Right right, Stretch upcoming, Use use) {
    const Word *fetched = upcoming.first, *const end = fetched + upcoming.words;
    const auto fetch = [&]() __attribute__((always_inline)) {
      UMBEL_UNROLL
      for (int i = 0; i < kVectors * kLanes; i += kLine / sizeof(Word))
        __builtin_prefetch(fetched + i);
      fetched += kVectors * kLanes;
    };
    for_tiles<Widest>(right.vectors, [&](auto wide, int vector) __attribute__((always_inline)) {
      for_tiles<kSums / Widest>(left.rows, [&](auto tall, int row) __attribute__((always_inline)) {
        constexpr int Rows = decltype(tall)::value, Vectors = decltype(wide)::value;
        Ints sums[Rows][Vectors] = {};
        const int16_t* terms = left.terms + row * kPiece;
        const Word* words = right.words + vector * right.vector_stride;
        for (int step = 1; step <= right.steps; step++) {
          hide(terms);
          UMBEL_UNROLL
          for (int word = 0; word < Fixed::kWords; word++, words += right.word_stride) {
            if ((Rows <= 3 || word == 0) && fetched < end) fetch();
            const auto column = [&](int v) {
              // There may be no registers to keep them in for the next row.
              if (v == 0 && Vectors > kTileVectors) hide(words);
              return load<Words>(words + v * right.vector_stride);
            };
            add_word(terms + 2 * word, kPiece, column, sums);
          }
          terms += Fixed::kTerms + (step % kPieceSteps ? 0 : left.piece_stride - kPiece);
        }
        UMBEL_UNROLL
        for (int r = 0; r < Rows; r++) {
          UMBEL_UNROLL
          for (int v = 0; v < Vectors; v++) {
            use(row + r, vector + v, __builtin_convertvector(sums[r][v], Floats));
          }
        }
      });
    });
    while (fetched < end) fetch();
  }

  template <int Size>
  struct Constant {
    static constexpr int value = Size;
  };

  // Covers [first, end) with calls of body(Constant<size>, start), in the largest sizes that fit.
  template <int Size, class Body>
  static UMBEL_INLINE void for_tiles(int end, Body body, int first = 0) {
    for (; first + Size <= end; first += Size) body(Constant<Size>(), first);
    if constexpr (Size > 1) for_tiles<Size - 1>(end, body, first);
  }

  const AttentionTask& task_;
  const size_t rows_;
  Term* queries_;                        // [pieces][rows][kPiece]
  Term* shares_;                         // [rows][kPageSize], times the values' scales
  float *query_scales_, *share_scales_;  // [rows]
};

}  // namespace
}  // namespace umbel
