// AVX-512 with the dot products of bytes and of bfloat16s.
#define UMBEL_HAS_VNNI
#define UMBEL_HAS_BFLOAT16_DOT
#include "kernels/avx512.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAvx512Bf16 = make_kernels("avx512bf16");
