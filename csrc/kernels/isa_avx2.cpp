// AVX2 with FMA.
#include <immintrin.h>

#include "kernels/kernels.h"

namespace umbel {
namespace {

using Floats = float __attribute__((vector_size(32)));

// 12 sums, 2 weights, an input and the bfloat16 mask are all 16 registers.
constexpr int kTileRows = 6, kPanelVectors = 2;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

}  // namespace
}  // namespace umbel

#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAvx2 = make_kernels("avx2");
