# For any project that compiles the attention adapters, such as the one in tests/doubles.

# te_aiter_headers(NAME) defines an interface library with the headers of AITER and CK, and the
# definitions that they need. It finds AITER as the build does, and stops if there is none.
function(te_aiter_headers name)
  if(DEFINED ENV{NVTE_AITER_PATH})
    set(NVTE_AITER_PATH "$ENV{NVTE_AITER_PATH}" CACHE STRING "See docs/environment.md" FORCE)
  endif()
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env NVTE_AITER_PATH=${NVTE_AITER_PATH} --
            ${Python_EXECUTABLE} -m build_tools.libraries
    WORKING_DIRECTORY ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../..
    OUTPUT_VARIABLE variables ERROR_VARIABLE problem RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${problem}")
  endif()
  cmake_language(EVAL CODE "${variables}")
  add_library(${name} INTERFACE)
  target_include_directories(${name} SYSTEM INTERFACE ${TE_AITER_INCLUDES})
  target_compile_definitions(${name} INTERFACE ${TE_AITER_DEFINITIONS})
endfunction()
