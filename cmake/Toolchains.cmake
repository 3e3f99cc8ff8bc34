# Finds CUDA, and defines ropekit_flags: how every target of the project is compiled.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

set(ROPEKIT_HAS_CUDA OFF)
if(ROPEKIT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      # A GPU with no machine code here compiles the sm_90 PTX, which takes seconds.
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
      execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_gpus)
      foreach(blackwell IN ITEMS 100 120)
        if(known_gpus MATCHES "sm_${blackwell}")
          list(APPEND CMAKE_CUDA_ARCHITECTURES ${blackwell}-real)
        endif()
      endforeach()
    endif()
    enable_language(CUDA)
    # CMake before 3.25.2 does not know nvcc's flag for C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA_STANDARD 20)
    find_package(CUDAToolkit 12.0 REQUIRED)
    set(ROPEKIT_HAS_CUDA ON)
  endif()
endif()

add_library(ropekit_flags INTERFACE)
# Contraction is off everywhere, so that every back end rounds each product and gives the same bits.
target_compile_options(ropekit_flags INTERFACE
  $<$<COMPILE_LANGUAGE:C,CXX>:-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                              -ffp-contract=off>
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false --expt-relaxed-constexpr --threads=4 -Xfatbin=-compress-all
                             -Xcompiler=-Wall,-ffp-contract=off>)
target_compile_definitions(ropekit_flags INTERFACE ROPEKIT_HAS_CUDA=$<BOOL:${ROPEKIT_HAS_CUDA}>)
if(ROPEKIT_WERROR)
  target_compile_options(ropekit_flags INTERFACE
    $<$<COMPILE_LANGUAGE:C,CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
if(ROPEKIT_SANITIZE)
  target_compile_options(ropekit_flags INTERFACE
    $<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${ROPEKIT_SANITIZE} -fno-sanitize-recover=all>)
  target_link_options(ropekit_flags INTERFACE -fsanitize=${ROPEKIT_SANITIZE})
endif()
