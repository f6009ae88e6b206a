// AVX-512 with no dot products.
#include "kernels/avx512.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAvx512 = make_kernels("avx512");
