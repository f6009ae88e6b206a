// A recorded list of operations on buffers, replayed for each batch.
//
// Shapes are checked as operations are recorded, and the batch as it arrives.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "adapter.h"
#include "experts.h"
#include "kv_cache.h"
#include "matrix.h"
#include "state_cache.h"

namespace umbel {

// A buffer's number, a first column and a width.
using View = std::tuple<int, int, int>;
using Vector = std::vector<float>;

class Program {
 public:
  Program(std::shared_ptr<Cpu> cpu, std::shared_ptr<KvCache> cache);
  Program(const Program&) = delete;

  // A new buffer, with a row for each token of a batch or for each selected one.
  int buffer(int width, bool selected);

  // Each of these records an operation that fills the buffer `out`.
  void embed(int out, std::shared_ptr<Matrix> table, bool by_position);
  void norm(int out, View x, Vector gain, std::optional<Vector> bias, float epsilon, bool centre);
  void linear(int out, View x, std::shared_ptr<Matrix> weights, std::optional<Vector> bias,
              std::optional<int> residual, std::optional<Activation> activation);
  void turns(int out, Vector frequencies, float amplitude);
  void rotary(int out, View x, View turns, int head_size);
  // `bias` has, for each head, an odd number of entries that are centred on the distance 0.
  void attention(int out, View q, int layer, float scale, Sees sees, std::optional<int> window,
                 std::vector<Vector> bias, float cap, Vector sinks);
  void experts(int out, View x, View logits, Experts layer);
  // The layer's state lies at `offset` in each slot.
  void convolve(int out, View x, Convolution layer, std::shared_ptr<StateCache> states,
                size_t offset);
  void delta_rule(int out, View qkv, View a, View b, DeltaRule layer,
                  std::shared_ptr<StateCache> states, size_t offset);
  // activation(a) * b. `a` may have one column, for all of b's.
  void multiply(int out, View a, View b, std::optional<Activation> activation);
  void cap(int out, View x, float limit);
  void add(int out, View a, View b);
  void scale(int out, View x, float factor);
  void select_rows(int out, View x);

  // Records the writing of keys and values to the cache.
  void store(View k, View v, int layer);

  // Copies pages, in order, then replays the operations, with `result` as the buffer `output`.
  void run(const Batch& batch, std::optional<int> output, Rows result);

  const std::shared_ptr<Cpu> cpu;
  // If it is set, between runs, they add up here the seconds of each kind of operation.
  std::optional<std::map<std::string, double>> profile;

 private:
  struct Buffer {
    int width;
    bool selected;
    Scratch memory;
    Rows rows;  // of the current step
  };
  struct Operation {
    const char* kind;
    int out;
    std::function<void(const Step&, Rows out)> run;
  };

  const Buffer& checked(int buffer) const;
  void expect(View view, int width, bool selected) const;
  void use(const StateCache& states, size_t offset, size_t floats);
  Rows rows_of(View view) const;
  // Records body(row, output row) for every row.
  template <class Body>
  void record_rowwise(int out, Body body);

  const std::shared_ptr<KvCache> cache_;
  std::vector<Buffer> buffers_;
  std::vector<Operation> operations_;
  std::vector<const Matrix*> matrices_;  // in the order of their use
  int token_limit_ = kMaxSize, position_limit_ = kMaxSize, slot_limit_ = 0;
  Scratch expert_rows_;
  LowRankTerms low_rank_;
};

}  // namespace umbel
