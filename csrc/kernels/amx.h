// The instructions of Intel's matrix unit, on its eight registers of up to 16 lines.
//
// They are written in assembly because GCC 12's intrinsics do not say that they touch memory.
#pragma once

#include "kernels/types.h"

namespace umbel {
namespace {

constexpr int kAmxRows = 16;
// Registers: four of sums, two of inputs and two of weights.
constexpr int kAmxInputs = 4, kAmxWeights = 6;

// The first two sums and the first input have `upper` rows, and the others `lower`. Whatever else
// uses the unit on this thread may have changed its shapes, so they are read back each time.
UMBEL_INLINE void amx_shape(uint64_t upper, uint64_t lower) {
  using Config = uint64_t __attribute__((vector_size(64)));
  // The palette; from byte 16, each register's width in bytes; from byte 48, its rows.
  constexpr uint64_t kWidths = kLine * 0x0001000100010001;
  const uint64_t rows = upper * 0x0100000101 | lower * 0x010001010000 | kAmxRows * 0x0101ull << 48;
  const Config wanted = {1, 0, kWidths, kWidths, 0, 0, rows, 0};
  Config current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (any((Ints)(current ^ wanted))) asm volatile("ldtilecfg %0" : : "m"(wanted));
}

template <int To>
UMBEL_INLINE void amx_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(To));
}

// Strides are in bytes.
template <int To>
UMBEL_INLINE void amx_load(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2), %%tmm%c0" : : "i"(To), "r"(from), "r"(stride) : "memory");
}

template <int From>
UMBEL_INLINE void amx_store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)" : : "i"(From), "r"(to), "r"(stride) : "memory");
}

template <int Sums, int Inputs, int Weights>
UMBEL_INLINE void amx_add_bfloat16s() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

}  // namespace
}  // namespace umbel
