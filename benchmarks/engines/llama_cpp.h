// Included ahead of llama.cpp's sources. GCC 12 takes this intrinsic to read 8 of its 64 bytes and
// drops the stores to the rest, so that llama.cpp crashes on a CPU with AMX.
#ifdef __AMX_TILE__
#include <immintrin.h>
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#endif
