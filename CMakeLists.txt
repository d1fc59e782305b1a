cmake_minimum_required(VERSION 3.20)
project(jsparse LANGUAGES CXX)

option(JSPARSE_SANITIZE "Build the CPU kernels with AddressSanitizer and UBSan" OFF)
option(JSPARSE_CUDA "Build the CUDA kernels if nvcc is found" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_MODULE_SUFFIX .so)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__version__)"
  OUTPUT_VARIABLE JAXLIB_VERSION OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include_directories(SYSTEM "${JAXLIB_DIR}/include")
include_directories(csrc)

include(csrc/cpu.cmake)
if(JSPARSE_CUDA)
  include(csrc/cuda.cmake)
endif()
