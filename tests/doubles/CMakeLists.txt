# The host platform's core with the real vendor adapters, linked to doubles of the vendor libraries.
cmake_minimum_required(VERSION 3.25)
project(doubles LANGUAGES CXX)

cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $ORIGIN)
set(ENV{NVTE_PLATFORM} host)
add_subdirectory(${root} product)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

find_path(ROCM_INCLUDE hipblaslt/hipblaslt.h HINTS $ENV{ROCM_PATH}/include /opt/rocm/include REQUIRED)
add_library(te_doubles SHARED machine.cpp hipblaslt.cpp hipblaslt_kernels.cpp)
target_include_directories(te_doubles PUBLIC .)
target_include_directories(te_doubles SYSTEM INTERFACE ${ROCM_INCLUDE} PRIVATE ${ROCM_INCLUDE})
target_compile_definitions(te_doubles PUBLIC __HIP_PLATFORM_AMD__)
target_compile_options(te_doubles PRIVATE -march=native)
install(TARGETS te_doubles LIBRARY DESTINATION transformer_engine)

add_custom_command(
  OUTPUT blaslt.cpp
  COMMAND Python::Interpreter -m build_tools.hipify csrc/gemm/blaslt.cpp
          ${PROJECT_BINARY_DIR}/blaslt.cpp
  DEPENDS ${root}/build_tools/hipify.py ${root}/csrc/gemm/blaslt.cpp
  WORKING_DIRECTORY ${root}
  VERBATIM)
add_library(te_blaslt OBJECT ${PROJECT_BINARY_DIR}/blaslt.cpp)
set_target_properties(te_blaslt PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_link_libraries(te_blaslt PRIVATE te_core te_doubles)

get_target_property(sources te_core SOURCES)
list(FILTER sources EXCLUDE REGEX "gemm/host\\.cpp$")
set_target_properties(te_core PROPERTIES SOURCES "${sources}")
target_link_libraries(_native PRIVATE te_blaslt te_doubles)
target_compile_options(_native PRIVATE -O0)  # the bindings take long to optimize, and do little

include(attention.cmake OPTIONAL)
