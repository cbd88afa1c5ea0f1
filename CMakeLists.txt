# setup.py sets the FK_* variables. Nothing here needs torch.
cmake_minimum_required(VERSION 3.24)
project(fastkernels LANGUAGES CXX)

option(FK_WERROR "Treat warnings as errors" OFF)
set(FK_CUDA_ARCHITECTURES "" CACHE STRING "Empty skips the CUDA module")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(warnings -Wall -Wextra $<$<BOOL:${FK_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
include_directories(csrc)

function(add_python_module name source)
  add_library(${name} MODULE ${source})
  target_include_directories(${name} SYSTEM PRIVATE ${FK_PYTHON_INCLUDES})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ${FK_MODULE_SUFFIX})
  if(APPLE)
    target_link_options(${name} PRIVATE -undefined dynamic_lookup)
  endif()
endfunction()

add_python_module(_fastkernels_cpu csrc/cpu/module.cpp)
# On Linux, torch has already loaded the same OpenMP runtime. On macOS a second one aborts the process.
if(NOT APPLE)
  find_package(OpenMP)
endif()

# The linker keeps the first copy of a standard-library function, so paths are added from the plainest up.
function(add_cpu_path name)
  add_library(${name} OBJECT csrc/cpu/entry.cpp)
  target_compile_definitions(${name} PRIVATE FK_PATH=${name})
  target_compile_options(${name} PRIVATE -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(_fastkernels_cpu PRIVATE ${name})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  else()
    target_compile_options(${name} PRIVATE -Wno-unknown-pragmas)
  endif()
endfunction()

add_cpu_path(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512_flags -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512)
  add_cpu_path(avx2 -mavx2 -mfma -mf16c)
  add_cpu_path(avx512 ${avx512_flags})
  add_cpu_path(avx512bf16 ${avx512_flags} -mavx512bf16)
  target_compile_definitions(_fastkernels_cpu PRIVATE FK_X86_PATHS)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"tdpbf16ps %tmm2, %tmm1, %tmm0\"); }" FK_ASSEMBLES_AMX)
  if(FK_ASSEMBLES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_cpu_path(amx ${avx512_flags} -DFK_MATRIX_UNIT)
    target_compile_definitions(_fastkernels_cpu PRIVATE FK_AMX_PATH)
  endif()
endif()

if(FK_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${FK_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  add_python_module(_fastkernels_cuda csrc/cuda/module.cpp)
  target_sources(_fastkernels_cuda PRIVATE csrc/cuda/entry.cu)
  string(REPLACE ";" " " described "${FK_CUDA_ARCHITECTURES}")
  target_compile_definitions(_fastkernels_cuda PRIVATE FK_PATH=gpu
                             "$<$<COMPILE_LANGUAGE:CXX>:FK_ARCHITECTURES=\"${described}\">"
                             "$<$<COMPILE_LANGUAGE:CXX>:FK_TOOLKIT=\"${CMAKE_CUDA_COMPILER_VERSION}\">")
  # With FK_WERROR, a register spill fails the build too.
  set(strict -Werror=all-warnings -Xptxas=--warn-on-spills -Xcompiler=-Wall,-Wextra,-Werror)
  target_compile_options(_fastkernels_cuda PRIVATE
                         "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;$<$<BOOL:${FK_WERROR}>:${strict}>>")
  # The static runtime stays private, so that it can't be confused with torch's.
  target_link_options(_fastkernels_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
