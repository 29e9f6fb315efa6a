cmake_minimum_required(VERSION 3.25)
project(transformer_engine LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
foreach(language CXX HIP CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(build_tools/cmake/plan.cmake)

set(tables ${PROJECT_SOURCE_DIR}/transformer_engine/common)
set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/ops.h ${generated}/arch.h
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/build_tools/generate.py ${generated}
  DEPENDS build_tools/generate.py ${tables}/arch.json ${tables}/_arch.py ${tables}/_formats.py
          ${tables}/_op_table.py
  VERBATIM)

# A small file takes less time than its headers, which are parsed again for each target. So those
# compile as one, and their private names must differ.
file(GLOB small_kernels CONFIGURE_DEPENDS csrc/kernels/*.cu csrc/platform/*.cu)
set(kernels ${small_kernels})
list(FILTER kernels INCLUDE REGEX "/(activation_[a-z]+|dropout|norm_[a-z]+|quantize)\\.cu$")
list(REMOVE_ITEM small_kernels ${kernels})
list(TRANSFORM small_kernels REPLACE "^.+$" "#include \"\\0\"\n")
string(JOIN "" includes ${small_kernels})
file(CONFIGURE OUTPUT ${generated}/small_kernels.cu CONTENT "@includes@" @ONLY)
list(APPEND kernels ${generated}/small_kernels.cu)

# The core knows no framework and no Python: each binding links it.
add_library(te_core STATIC ${kernels} csrc/gemm/gemm.cpp csrc/gemm/grouped.cpp
                           ${generated}/ops.h ${generated}/arch.h)
target_include_directories(te_core PUBLIC csrc ${generated})
string(TOUPPER ${TE_PLATFORM} platform)
target_compile_definitions(te_core PUBLIC TE_PLATFORM_${platform})
include(build_tools/cmake/${TE_PLATFORM}.cmake)
include(build_tools/cmake/attention.cmake)
include(build_tools/cmake/record.cmake)

execute_process(
  COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_folder})
pybind11_add_module(_native NO_EXTRAS csrc/bindings/python.cpp csrc/bindings/sequence.cpp
                                      csrc/bindings/xla.cpp)
set_target_properties(_native PROPERTIES UNITY_BUILD ON)  # most of their code is the same templates
target_link_libraries(_native PRIVATE te_core)
string(REPLACE ";" "," targets "${TE_TARGETS}")
target_compile_definitions(_native PRIVATE "TE_TARGETS=\"${targets}\"")
install(TARGETS _native LIBRARY DESTINATION transformer_engine)

if(SKBUILD)  # beside the package, where another engine's files cannot overwrite it
  install(FILES transformer_engine/_guard.py DESTINATION . RENAME transformer_engine_guard.py)
  install(FILES build_tools/transformer_engine_guard.pth DESTINATION .)
endif()
