// AVX-512 with the bfloat16 dot product.
#include "kernels/avx512.h"
#include "kernels/vector.h"

#define UMBEL_HAS_BFLOAT16_DOT

namespace umbel {
namespace {

inline Floats dot_add(Words a, Words b, Floats c) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

}  // namespace
}  // namespace umbel

#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAvx512Bf16 = make_kernels("avx512bf16");
