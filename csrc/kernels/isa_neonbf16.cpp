// Arm with the matrix product of bytes (i8mm) and the dot product of bfloat16s.
#define UMBEL_HAS_NEON_DOT
#define UMBEL_HAS_BYTE_SQUARES
#define UMBEL_HAS_BFLOAT16_DOT
#include "kernels/neon.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kNeonBf16 = make_kernels("neonbf16");
