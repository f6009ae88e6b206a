// Any 64-bit Arm CPU.
#include "kernels/neon.h"
#include "kernels/table.h"

constexpr umbel::Kernels umbel::kNeon = make_kernels("neon");
