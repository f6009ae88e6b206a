// AVX-512 with the dot product of bytes.
#define UMBEL_HAS_VNNI
#include "kernels/avx512.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAvx512Vnni = make_kernels("avx512vnni");
