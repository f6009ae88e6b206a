// The pool of recurrent states, and the layers that read and write it.
//
// A slot has all those layers' state at one position of one sequence, each at its own offset.
#pragma once

#include "cpu.h"
#include "step.h"

namespace umbel {

// Each channel on its own, over the last few tokens. Its state is all of those but the newest.
struct Convolution {
  Convolution(int width, std::vector<float> weights, std::vector<float> bias, bool silu);
  size_t floats() const { return size_t{1} * (taps - 1) * width; }

  int width, taps;
  std::vector<float> weights;  // [taps][width], the oldest token's first
  std::vector<float> bias;     // empty, or [width]
  bool silu;
};

// The gated delta rule. Its state is [heads][strips][key_size][kDeltaStrip].
struct DeltaRule {
  DeltaRule(int key_heads, int key_size, int value_size, std::vector<float> log_rates,
            std::vector<float> offsets, bool tiled);
  size_t floats() const { return checked_product(size_t{1} * heads * strips, strip_floats()); }
  size_t strip_floats() const { return size_t{1} * key_size * kDeltaStrip; }

  int heads, key_heads, key_size, value_size, strips;
  std::vector<float> log_rates,
      offsets;  // [heads]: decay = exp(-exp(log_rate) softplus(a + offset))
  bool tiled;   // heads take the key heads in turn, and not each in a run
};

class StateCache {
 public:
  StateCache(size_t floats, int slots);

  void convolve(Cpu& cpu, const Step& step, const Convolution& layer, size_t offset, Rows x,
                Rows out);
  // `qkv` is [queries | keys | values]. `a` sets each head's decay, and `b` its rate of writing.
  void delta_rule(Cpu& cpu, const Step& step, const DeltaRule& layer, size_t offset, Rows qkv,
                  Rows a, Rows b, Rows out);

  const size_t floats;  // in a slot
  const int slots;

 private:
  float* at(int slot, size_t offset) const {
    return reinterpret_cast<float*>(memory_.data()) + slot * floats + offset;
  }

  Mapping memory_;
};

}  // namespace umbel
