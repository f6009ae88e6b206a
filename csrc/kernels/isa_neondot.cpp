// Arm with the dot product of bytes.
#define UMBEL_HAS_NEON_DOT
#include "kernels/neon.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kNeonDot = make_kernels("neondot");
