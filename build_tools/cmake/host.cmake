# The kernels as plain C++, with a fiber for each thread.

set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
target_sources(te_core PRIVATE csrc/platform/host.cpp csrc/gemm/host.cpp)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
# Without contraction every CPU gives the same bits.
target_compile_options(te_core PRIVATE -ffp-contract=off -fno-strict-aliasing -Wno-unknown-pragmas)

if(TE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(te_core PUBLIC ${sanitize})
  target_link_options(te_core PUBLIC ${sanitize})
  target_compile_options(te_core INTERFACE -O0)  # the bindings take long to optimize, and do little
endif()
