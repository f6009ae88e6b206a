// Recurrent layers, a token at a time. Prompts take the same path, so the bits never change.
#pragma once

#include "kernels/activations.h"

namespace umbel {
namespace {

void convolve(const ConvolutionTask& task) {
  for_vectors(task.width, [&](int i, int n) {
    Floats sum = task.bias ? load(task.bias + i, n) : Floats{};
    for (int tap = 0; tap < task.taps; tap++) {
      const Floats weight = load(task.weights + size_t{1} * tap * task.width + i, n);
      sum = multiply_add(weight, load(task.inputs[tap] + i, n), sum);
    }
    store(task.output + i, task.silu ? sum * sigmoid(sum) : sum, n);
  });
}

// Each column of the state is a recurrence of its own, so a strip of them needs no other.
void delta_rule(const DeltaTask& task) {
  constexpr int kVectors = kLanes >= 8 ? 4 : 2;  // three sets of them must fit in registers
  static_assert(kDeltaStrip % (kVectors * kLanes) == 0);
  for (int first = 0; first < kDeltaStrip; first += kVectors * kLanes) {
    const float* before = task.before + first;
    float* after = task.after + first;
    Floats recalled[kVectors] = {}, change[kVectors], out[kVectors] = {};
    for (int i = 0; i < task.key_size; i++) {
      UMBEL_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const Floats state = load(before + i * kDeltaStrip + v * kLanes);
        recalled[v] = multiply_add(state, splat(task.key[i]), recalled[v]);
      }
    }
    UMBEL_UNROLL
    for (int v = 0; v < kVectors; v++) {
      change[v] = (load(task.value + first + v * kLanes) - recalled[v] * task.decay) * task.rate;
    }
    for (int i = 0; i < task.key_size; i++) {
      UMBEL_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const int at = i * kDeltaStrip + v * kLanes;
        const Floats state =
            multiply_add(splat(task.key[i]), change[v], load(before + at) * task.decay);
        store(after + at, state);
        out[v] = multiply_add(state, splat(task.query[i]), out[v]);
      }
    }
    UMBEL_UNROLL
    for (int v = 0; v < kVectors; v++) store(task.output + first + v * kLanes, out[v]);
  }
}

}  // namespace
}  // namespace umbel
