// AVX-512 without bfloat16 instructions: weights are widened to float32.
#include "kernels/avx512.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAvx512 = make_kernels("avx512");
