#include "cpu.h"

#if defined(UMBEL_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif
#ifdef UMBEL_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#endif

namespace umbel {

#ifdef UMBEL_AMX
// Linux gives a process the matrix unit's registers only on request.
static bool obtain_amx() {
  constexpr unsigned kWanted = 1 << 22 | 1 << 24;   // AMX-BF16 and AMX-TILE
  constexpr int kRequest = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kWanted) == kWanted &&
         syscall(SYS_arch_prctl, kRequest, kTileData) == 0;
}
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef UMBEL_X86
  // These also check that the operating system saves the wide registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef UMBEL_EMULATE_AVX512
  const bool avx512 = avx2, vnni = avx2, bfloat16 = avx2;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = __builtin_cpu_supports("avx512vnni");
  const bool bfloat16 = __builtin_cpu_supports("avx512bf16");
#endif
#ifdef UMBEL_AMX
  static const bool amx = obtain_amx();
  if (avx512 && vnni && bfloat16 && amx) supported.push_back(&kAmx);
#endif
  // On Intel's CPUs the bfloat16 dot product is the slower way to multiply bfloat16 weights.
  const bool intel = __builtin_cpu_is("intel");
  if (avx512 && vnni && bfloat16 && !intel) supported.push_back(&kAvx512Bf16);
  if (avx512 && vnni) supported.push_back(&kAvx512Vnni);
  if (avx512 && vnni && bfloat16 && intel) supported.push_back(&kAvx512Bf16);
  if (avx512) supported.push_back(&kAvx512);
  if (avx2) supported.push_back(&kAvx2);
#endif
#ifdef UMBEL_ARM
#if defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  constexpr unsigned long kWanted = 1 << 13 | 1 << 14;  // HWCAP2_I8MM and _BF16, in new headers
  if (dot && (getauxval(AT_HWCAP2) & kWanted) == kWanted) supported.push_back(&kNeonBf16);
  if (dot) supported.push_back(&kNeonDot);
#elif defined(__APPLE__)
  supported.push_back(&kNeonDot);  // every Apple silicon Mac has it
#endif
  supported.push_back(&kNeon);
#endif
  supported.push_back(&kPortable);
  return supported;
}

static const Kernels& find_kernels(const std::string& isa) {
  for (const Kernels* kernels : supported_kernels()) {
    if (isa == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + isa);
}

static int checked_threads(int threads) {
  require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
  return threads;
}

Cpu::Cpu(const std::string& isa, int threads)
    : kernels(find_kernels(isa)),
      shares(checked_threads(threads)),
      pool_(std::make_unique<ThreadPool>(threads)) {}

Cpu::~Cpu() {
  // A forked child has the pool but not its threads: joining them would never return.
  if (getpid() != process_) static_cast<void>(pool_.release());
}

std::unique_lock<std::mutex> Cpu::lock() {
  require(getpid() == process_, "a model cannot be used in a forked process");
  return std::unique_lock(mutex_);
}

}  // namespace umbel
