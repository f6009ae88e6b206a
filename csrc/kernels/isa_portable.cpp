// Any CPU: the compiler maps 128-bit vectors onto SSE2, NEON or scalars.
#include "kernels/kernels.h"

namespace umbel {
namespace {

using Floats = float __attribute__((vector_size(16)));

// 8 sums, 2 weights, an input and a product fit in SSE2's 16 registers.
constexpr int kTileRows = 4, kPanelVectors = 2;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

}  // namespace
}  // namespace umbel

#include "kernels/table.h"

constexpr umbel::Kernels umbel::kPortable = make_kernels("portable");
