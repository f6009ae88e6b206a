// The vectors of both AVX-512 builds.
#pragma once

#ifdef UMBEL_EMULATE_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/fmadd.h>
#else
#include <immintrin.h>
#endif

#include "kernels/kernels.h"

namespace umbel {
namespace {

using Floats = float __attribute__((vector_size(64)));

// 24 sums, 4 weights, an input and the bfloat16 mask take 30 of the 32 registers.
constexpr int kTileRows = 6, kPanelVectors = 4;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

}  // namespace
}  // namespace umbel
