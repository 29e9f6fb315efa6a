# Runs build_tools/plan.py and takes over its TE_* variables.

# An option comes from the environment or from -D. It is cached, so that it still holds when a
# new source file makes the build tool configure again.
set(options "")
foreach(name NVTE_PLATFORM NVTE_FRAMEWORK NVTE_ROCM_ARCH NVTE_CUDA_ARCHS NVTE_SANITIZE
             NVTE_FUSED_ATTN_CK NVTE_FUSED_ATTN_AOTRITON NVTE_AITER_PATH NVTE_AOTRITON_PATH
             NVTE_CK_KERNELS NVTE_CK_MINIMAL)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}" CACHE STRING "See docs/environment.md" FORCE)
  endif()
  string(REPLACE ";" "," value "${${name}}")
  list(APPEND options "${name}=${value}")
endforeach()

execute_process(
  COMMAND ${CMAKE_COMMAND} -E env ${options}
          ${Python_EXECUTABLE} -m build_tools.plan ${PROJECT_BINARY_DIR}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  RESULT_VARIABLE failed ERROR_VARIABLE problem ECHO_OUTPUT_VARIABLE)
if(failed)
  message(FATAL_ERROR "${problem}")
elseif(problem)
  message(WARNING "${problem}")
endif()
include(${PROJECT_BINARY_DIR}/plan.cmake)
file(GLOB_RECURSE planners build_tools/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${planners} 3rdparty/pins.json transformer_engine/common/arch.json
  transformer_engine/common/_ck_kernels.py)
