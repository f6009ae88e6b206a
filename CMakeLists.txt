cmake_minimum_required(VERSION 3.18...4.0)
project(umbel LANGUAGES CXX)

option(UMBEL_WERROR "Treat warnings as errors" OFF)
option(UMBEL_EMULATE_AVX512 "Run the AVX-512 kernels through SIMDe, to test them without the CPU" OFF)
option(UMBEL_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_kernels NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/adapter.cpp
  csrc/bindings.cpp
  csrc/cpu.cpp
  csrc/experts.cpp
  csrc/kv_cache.cpp
  csrc/matrix.cpp
  csrc/program.cpp
  csrc/sampler.cpp
  csrc/state_cache.cpp
  csrc/step.cpp
  csrc/thread_pool.cpp
  csrc/kernels/isa_portable.cpp)
target_include_directories(_kernels PRIVATE csrc)
target_link_libraries(_kernels PRIVATE Threads::Threads)
# A compiler that fuses a*b+c where it likes would give a row different bits in different tiles.
target_compile_options(_kernels PRIVATE -Wall -Wextra -ffp-contract=off $<$<BOOL:${UMBEL_WERROR}>:-Werror>)

if(UMBEL_SANITIZE)
  target_compile_options(_kernels PRIVATE -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_kernels PRIVATE -fsanitize=address,undefined)
endif()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()

# Each instruction set has a file, and a variable with its flags.
if(processor MATCHES "^(x86_64|AMD64)$")
  set(instruction_sets avx2 avx512 avx512vnni avx512bf16)
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 -mfma -mprfchw -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512vnni ${avx512} -mavx512vnni)
  set(avx512bf16 ${avx512vnni} -mavx512bf16)
  if(UMBEL_EMULATE_AVX512)
    set(avx512 ${avx2} -O1 -Wno-psabi)
    set(avx512vnni ${avx512})
    set(avx512bf16 ${avx512})
    target_compile_definitions(_kernels PRIVATE UMBEL_EMULATE_AVX512 UMBEL_UNROLL=)
  elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # A compiler that knows this flag comes with an assembler that knows the instructions.
    include(CheckCXXCompilerFlag)
    check_cxx_compiler_flag(-mamx-tile knows_amx)
    if(knows_amx)
      list(APPEND instruction_sets amx)
      set(amx ${avx512bf16} -mamx-tile -mamx-bf16)
      target_compile_definitions(_kernels PRIVATE UMBEL_AMX)
    endif()
  endif()
  target_compile_definitions(_kernels PRIVATE UMBEL_X86)
elseif(processor MATCHES "^(aarch64|arm64)$")
  set(instruction_sets neon neondot)
  set(neondot -march=armv8.2-a+dotprod)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    list(APPEND instruction_sets neonbf16)
    set(neonbf16 ${neondot}+i8mm+bf16)
  endif()
  target_compile_definitions(_kernels PRIVATE UMBEL_ARM)
endif()
foreach(isa IN LISTS instruction_sets)
  target_sources(_kernels PRIVATE csrc/kernels/isa_${isa}.cpp)
  set_source_files_properties(csrc/kernels/isa_${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}}")
endforeach()

install(TARGETS _kernels LIBRARY DESTINATION umbel/backends/native)
