// What no engine can exceed on this machine: read bandwidth and arithmetic peaks, as JSON.
// Build with -O2 -march=native -ffp-contract=fast -pthread. The argument is the thread count.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define REGISTER "+v"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define REGISTER "+w"
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef long long Bits __attribute__((vector_size(VECTOR_BYTES)));

#define FLOAT32(sum, a, b) ((Floats)sum + (Floats)a * (Floats)b)

#if defined(__AVX512BF16__)
#define BFLOAT16(sum, a, b) _mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b)
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define BFLOAT16(sum, a, b) vbfdotq_f32((float32x4_t)sum, (bfloat16x8_t)a, (bfloat16x8_t)b)
#endif

#if defined(__AVX512VNNI__)
#define INT16(sum, a, b) _mm512_dpwssd_epi32(sum, a, b)
#elif defined(__AVX512BW__)
#define INT16(sum, a, b) _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
#elif defined(__AVXVNNI__)
#define INT16(sum, a, b) _mm256_dpwssd_avx_epi32(sum, a, b)
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define INT16(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#endif

#if defined(__AVX512VNNI__)
#define INT8(sum, a, b) _mm512_dpbusd_epi32(sum, a, b)
#elif defined(__AVX512BW__)
#define INT8(sum, a, b) \
  _mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1)))
#elif defined(__AVXVNNI__)
#define INT8(sum, a, b) _mm256_dpbusd_avx_epi32(sum, a, b)
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define INT8(sum, a, b) \
  _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)))
#elif defined(__ARM_FEATURE_DOTPROD)
#define INT8(sum, a, b) vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b)
#endif

// Makes the compiler forget a value, so that it neither hoists nor drops the work on it.
#define OPAQUE(vector) __asm__ volatile("" : REGISTER(vector))

enum {
  TRIALS = 10,
  CHAINS = 12,  // independent sums: a latency of 6 cycles on 2 pipes, within 16 registers
  ROUNDS = 1 << 23,
  HUGE_PAGE = 2 << 20,
  MEMORY_BYTES = 1 << 30,  // well past any cache
};

#define ARITHMETIC(name, STEP)                                    \
  static void* name(void* unused) {                               \
    Bits sums[CHAINS] = {0}, a = {0}, b = {0};                    \
    OPAQUE(b);                                                    \
    for (int round = 0; round < ROUNDS; round++) {                \
      _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) { \
        OPAQUE(a);                                                \
        Bits sum = (Bits)STEP(sums[i], a, b);                     \
        OPAQUE(sum);                                              \
        sums[i] = sum;                                            \
      }                                                           \
    }                                                             \
    return unused;                                                \
  }

ARITHMETIC(float32, FLOAT32)
#ifdef BFLOAT16
ARITHMETIC(bfloat16, BFLOAT16)
#endif
#ifdef INT16
ARITHMETIC(int16, INT16)
#endif
#ifdef INT8
ARITHMETIC(int8, INT8)
#endif

#if defined(__AMX_BF16__) && defined(__AMX_INT8__)
enum { TILE_ROUNDS = 1 << 20 };

// Four sums of 16 by 16, from two registers of inputs and two of weights, all of whole lines.
#define TILES(name, STEP)                                                  \
  static void* name(void* unused) {                                        \
    unsigned char shapes[64] = {1};                                        \
    for (int i = 0; i < 8; i++) shapes[16 + 2 * i] = 64, shapes[48 + i] = 16; \
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));                      \
    for (int round = 0; round < TILE_ROUNDS; round++) {                    \
      STEP(0, 4, 6);                                                       \
      STEP(1, 4, 7);                                                       \
      STEP(2, 5, 6);                                                       \
      STEP(3, 5, 7);                                                       \
    }                                                                      \
    return unused;                                                         \
  }

TILES(amx_bfloat16, _tile_dpbf16ps)
TILES(amx_int8, _tile_dpbsud)
#endif

static int threads, streams;
static char* memory;
static size_t share;  // of the memory, for each thread

// Reads a share as `streams` runs side by side, since prefetchers differ in what they like.
static void* read_share(void* index) {
  const char* start = memory + (intptr_t)index * share;
  const size_t length = share / streams;
  for (size_t offset = 0; offset < length; offset += 256)
    for (int stream = 0; stream < streams; stream++)
      for (int i = 0; i < 256; i += 64) {  // one load brings in the whole cache line
        const char* line = start + stream * length + offset + i;
        __builtin_prefetch(line + 2048);
        (void)*(const volatile Bits*)line;
      }
  return NULL;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// Units a second with every thread doing `units` of `work`, at its best: noise only slows.
static double rate(void* (*work)(void*), double units) {
  double best = 0;
  for (int trial = 0; trial < TRIALS; trial++) {
    pthread_t handles[threads];
    const double start = now();
    for (intptr_t i = 0; i < threads; i++)
      if (pthread_create(&handles[i], NULL, work, (void*)i)) abort();
    for (int i = 0; i < threads; i++) pthread_join(handles[i], NULL);
    const double speed = units * threads / (now() - start);
    if (speed > best) best = speed;
  }
  return best;
}

static void print_peak(const char* name, void* (*work)(void*), int element_bytes) {
  const double operations = 2.0 * VECTOR_BYTES / element_bytes * CHAINS * ROUNDS;
  printf(", \"%s\": %.4g", name, rate(work, operations));
}

int main(int count, char** arguments) {
  threads = count == 2 ? atoi(arguments[1]) : 0;
  memory = aligned_alloc(HUGE_PAGE, MEMORY_BYTES);
  if (threads < 1 || !memory) return fputs("Needs a thread count and 1 GiB.\n", stderr), 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, MEMORY_BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 1, MEMORY_BYTES);
  share = MEMORY_BYTES / threads / 4096 * 4096;

  double bandwidth = 0;
  for (streams = 1; streams <= 8; streams *= 2) {
    const double speed = rate(read_share, share);
    if (speed > bandwidth) bandwidth = speed;
  }
  printf("{\"bandwidth\": %.4g", bandwidth);
  print_peak("float32", float32, 4);
#ifdef BFLOAT16
  print_peak("bfloat16", bfloat16, 2);
#endif
#ifdef INT16
  print_peak("int16", int16, 2);
#endif
#ifdef INT8
  print_peak("int8", int8, 1);
#endif
#ifdef TILES
  if (syscall(SYS_arch_prctl, 0x1023, 18) == 0) {  // asks Linux for the matrix unit
    const double operations = 2.0 * 4 * 16 * 16 * 64 * TILE_ROUNDS;
    printf(", \"amx_bfloat16\": %.4g", rate(amx_bfloat16, operations / 2));
    printf(", \"amx_int8\": %.4g", rate(amx_int8, operations));
  }
#endif
  puts("}");
}
