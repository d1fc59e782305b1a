# Neither math flag changes a result; they let square roots and selects vectorise.
add_compile_options(-Wall -Wextra -Wno-psabi -fno-math-errno -fno-trapping-math)
# Conditions are joined with `&` and `|` on purpose, to keep branches out of the inner loops.
add_compile_options($<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-bitwise-instead-of-logical>)
if(JSPARSE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(JSPARSE_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(jsparse_cpu MODULE
  csrc/axis_sums/axis_sums.cc
  csrc/axis_sums/run_sums.cc
  csrc/cholesky/cholesky.cc
  csrc/cholesky/cholesky_solve.cc
  csrc/cholesky/panels.cc
  csrc/cholesky/symbolic.cc
  csrc/compress/compress.cc
  csrc/extremes/extremes.cc
  csrc/fingerprint/strings.cc
  csrc/gate/gate.cc
  csrc/group/group.cc
  csrc/keys/admit.cc
  csrc/keys/find.cc
  csrc/keys/insert.cc
  csrc/keys/renew.cc
  csrc/mark/mark.cc
  csrc/merge/merge.cc
  csrc/neighbors/draw.cc
  csrc/neighbors/number.cc
  csrc/pick/pick.cc
  csrc/pool/pool.cc
  csrc/products/gradients.cc
  csrc/products/heads.cc
  csrc/products/sddmm.cc
  csrc/products/spmm.cc
  csrc/products/spmm_narrow.cc
  csrc/row_update/row_update.cc
  csrc/scores/scores.cc
  csrc/shared/compressed.cc
  csrc/shared/isa.cc
  csrc/shared/scratch.cc
  csrc/shared/version.cc
  csrc/skipping/skipping.cc
  csrc/softmax/softmax.cc
  csrc/spgemm/spgemm.cc
  csrc/tf_example/example_lists.cc
  csrc/triangular/triangular.cc
)
set_source_files_properties(csrc/shared/version.cc
  PROPERTIES COMPILE_DEFINITIONS JSPARSE_JAXLIB_VERSION="${JAXLIB_VERSION}")
# Nearly every file above includes this header, which takes a second to parse.
target_precompile_headers(jsparse_cpu PRIVATE <xla/ffi/api/ffi.h>)
if(JSPARSE_SANITIZE)
  target_compile_options(jsparse_cpu PRIVATE -Og)  # These compile sooner so, but the loops do not.
endif()

function(add_loops isa)
  add_library(loops_${isa} OBJECT
    csrc/shared/loops.cc csrc/skipping/skipping_loop.cc csrc/cholesky/dense_loops.cc
    csrc/extremes/extreme_loops.cc csrc/products/head_loops.cc csrc/softmax/softmax_loops.cc
    csrc/quantized/sum_loop.cc)
  target_compile_definitions(loops_${isa} PRIVATE JSPARSE_ISA=${isa})
  target_compile_options(loops_${isa} PRIVATE ${ARGN})
  target_link_libraries(jsparse_cpu PRIVATE loops_${isa})
endfunction()

# Narrowest first: where objects share an inline function, the linker keeps the first copy.
add_loops(kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(jsparse_cpu PRIVATE JSPARSE_X86)
  add_loops(kAvx2 -mavx2 -mfma)
  add_loops(kAvx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
endif()

# Eigen, for its AMD ordering, comes from the build requirement cmeel-eigen.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.metadata as m; print(m.distribution('cmeel-eigen').locate_file(''))"
  OUTPUT_VARIABLE EIGEN_SITE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(jsparse_cpu SYSTEM PRIVATE "${EIGEN_SITE}/cmeel.prefix/include/eigen3")

install(TARGETS jsparse_cpu LIBRARY DESTINATION jsparse/kernels)
