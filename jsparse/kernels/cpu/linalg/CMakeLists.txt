# Eigen, for its AMD ordering, comes from the build requirement cmeel-eigen.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.metadata as m; print(m.distribution('cmeel-eigen').locate_file(''))"
  OUTPUT_VARIABLE EIGEN_SITE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(jsparse_cpu SYSTEM PRIVATE "${EIGEN_SITE}/cmeel.prefix/include/eigen3")

target_sources(jsparse_cpu PRIVATE
  cholesky.cc
  cholesky_solve.cc
  compressed.cc
  panels.cc
  spgemm.cc
  symbolic.cc
  triangular.cc
)

function(add_dense_loops isa)
  add_library(dense_${isa} OBJECT dense_loops.cc)
  target_compile_definitions(dense_${isa} PRIVATE JSPARSE_ISA=${isa})
  target_compile_options(dense_${isa} PRIVATE ${ARGN})
  target_link_libraries(jsparse_cpu PRIVATE dense_${isa})
endfunction()

add_dense_loops(kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_dense_loops(kAvx2 -mavx2 -mfma)
  add_dense_loops(kAvx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
