# Finds CUTLASS's headers, and defines ropekit_cutlass: how a file that includes them is compiled.
# Without them, or without sm_90 among the architectures, there is no such target.
set(ROPEKIT_CUTLASS_DIR "" CACHE PATH "CUTLASS's source, with include/cutlass in it")
if(NOT ROPEKIT_CUTLASS OR NOT ROPEKIT_HAS_CUDA OR NOT CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|all|native)")
  return()
endif()

set(source "${ROPEKIT_CUTLASS_DIR}")
if(NOT source)  # NVIDIA's nvidia-cutlass wheel: where scripts/set_up.py puts it, or installed
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys, importlib.util as u; sys.path.insert(0, sys.argv[1]); \
print(u.find_spec('cutlass_library').submodule_search_locations[0])"
            ${PROJECT_SOURCE_DIR}/build/tools/cutlass
    OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(source "${package}/source")
endif()

# The kernels build on classes that CUTLASS may change, so another release is used only if named.
set(release 0)
if(EXISTS "${source}/include/cutlass/version.h")
  file(STRINGS "${source}/include/cutlass/version.h" lines REGEX "define CUTLASS_(MAJOR|MINOR) ")
  string(REGEX MATCHALL "[0-9]+" release "${lines}")
  list(JOIN release . release)
endif()
if(ROPEKIT_CUTLASS_DIR AND release VERSION_LESS 4.2)
  message(FATAL_ERROR "ROPEKIT_CUTLASS_DIR must hold CUTLASS 4.2 or later, but ${source} does not")
elseif(NOT ROPEKIT_CUTLASS_DIR AND NOT release VERSION_EQUAL 4.2)
  message(NOTICE "ropekit: CUTLASS 4.2 was not found, so a projection will always run as two steps")
  return()
endif()

add_library(ropekit_cutlass INTERFACE)
target_include_directories(ropekit_cutlass SYSTEM INTERFACE "${source}/include")
# wgmma exists only on sm_90a, so a target that links this must set CUDA_ARCHITECTURES to OFF.
# CUTLASS's assertions would keep ptxas from overlapping those instructions.
target_compile_options(ropekit_cutlass INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -DNDEBUG>)
