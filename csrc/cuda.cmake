# nvcc runs as a plain command that is allowed to fail. As a CMake language, a toolkit that is
# broken or refuses the host compiler would fail the whole build, the CPU kernels included.
find_program(JSPARSE_NVCC
  NAMES $ENV{CUDACXX} nvcc
  PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
  PATH_SUFFIXES bin)
if(NOT JSPARSE_NVCC)
  message(STATUS "No nvcc was found, so jsparse's CUDA kernels are left out")
  return()
endif()

# Code for sm_80 also runs on sm_86 and sm_89. Newer cards compile the last one's PTX.
set(JSPARSE_CUDA_ARCHITECTURES "75;80;90" CACHE STRING "Compute capabilities, oldest first")
set(JSPARSE_NVCC_FLAGS "" CACHE STRING "More flags for nvcc, such as -lineinfo or -Xptxas=-v")

foreach(architecture IN LISTS JSPARSE_CUDA_ARCHITECTURES)
  list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET JSPARSE_CUDA_ARCHITECTURES -1 newest)
list(APPEND targets -gencode=arch=compute_${newest},code=compute_${newest})

# The nvcc that pip installs looks for its libraries in lib64, but has them in lib.
cmake_path(GET JSPARSE_NVCC PARENT_PATH nvcc_folder)

file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cu csrc/*/*.cuh csrc/*/*.h)
set(library "${CMAKE_CURRENT_BINARY_DIR}/libjsparse_cuda.so")
add_custom_command(
  OUTPUT "${library}"
  DEPENDS ${sources}
  COMMAND "${CMAKE_COMMAND}" -E rm -f "${library}"
  COMMAND "${JSPARSE_NVCC}" -std=c++17 -O2 -DNDEBUG --threads 0 ${targets} ${JSPARSE_NVCC_FLAGS}
    -shared -cudart=static -Xcompiler=-fPIC,-fvisibility=hidden -Xlinker=--exclude-libs,ALL
    -isystem "${JAXLIB_DIR}/include" -I "${PROJECT_SOURCE_DIR}/csrc" -L "${nvcc_folder}/../lib"
    "${PROJECT_SOURCE_DIR}/csrc/shared/library.cu" -o "${library}"
    || "${CMAKE_COMMAND}" -E echo "warning: nvcc failed, so jsparse's CUDA kernels are left out"
  VERBATIM)
add_custom_target(jsparse_cuda ALL DEPENDS "${library}")

install(PROGRAMS "${library}" DESTINATION jsparse/kernels OPTIONAL)
