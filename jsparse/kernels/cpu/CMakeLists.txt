# Neither math flag changes a result; they let square roots and selects vectorise.
add_compile_options(-Wall -Wextra -Wno-psabi -fno-math-errno -fno-trapping-math)
# Conditions are joined with `&` and `|` on purpose, to keep branches out of the inner loops.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-bitwise-instead-of-logical>)
if(JSPARSE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(jsparse_cpu MODULE
  axis_sums.cc
  compress.cc
  example_lists.cc
  group.cc
  hash_strings.cc
  isa.cc
  merge.cc
  row_update.cc
  sddmm.cc
  skipping.cc
  spmm.cc
  spmm_narrow.cc
)

function(add_loops isa)
  add_library(loops_${isa} OBJECT loops.cc skipping_loop.cc linalg/dense_loops.cc)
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

add_subdirectory(linalg)

install(TARGETS jsparse_cpu LIBRARY DESTINATION jsparse/kernels)
