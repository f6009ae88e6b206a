// AVX-512 with Intel's matrix unit.
#define UMBEL_HAS_VNNI
#define UMBEL_HAS_BFLOAT16_DOT
#define UMBEL_HAS_AMX
#include "kernels/avx512.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kAmx = make_kernels("amx");
