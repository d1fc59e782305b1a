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
