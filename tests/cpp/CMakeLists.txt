find_package(GTest REQUIRED)
add_custom_target(cuda_tests)  # compiles the .cu files alone, which is all that works without a GPU

# Each folder is one test program. It links the objects, so it can reach private functions too.
file(GLOB entries LIST_DIRECTORIES true CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(suite IN LISTS entries)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  if(NOT sources)
    continue()
  endif()
  add_executable(${suite}_tests ${sources})
  target_compile_options(${suite}_tests PRIVATE -O1)  # builds much sooner
  target_include_directories(${suite}_tests PRIVATE .)
  target_link_libraries(${suite}_tests PRIVATE ropekit_objects GTest::gtest_main)

  file(GLOB cuda_sources CONFIGURE_DEPENDS ${suite}/*.cu)
  if(ROPEKIT_HAS_CUDA AND cuda_sources)
    add_library(${suite}_cuda OBJECT ${cuda_sources})
    target_include_directories(${suite}_cuda PRIVATE .)
    target_link_libraries(${suite}_cuda PRIVATE ropekit_objects GTest::gtest)
    target_link_libraries(${suite}_tests PRIVATE ${suite}_cuda)
    add_dependencies(cuda_tests ${suite}_cuda)
  endif()

  if(NOT suite STREQUAL engine)
    add_test(NAME ${suite} COMMAND ${suite}_tests)
  endif()
endforeach()

# The host runner has some 200 kernels, which would take minutes to inline and optimise.
file(GLOB kernels CONFIGURE_DEPENDS engine/host_*.cpp)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-DROPEKIT_INLINE=inline;-Og")

# A CPU that lacks an instruction set runs the best one that it has.
foreach(isa IN LISTS ROPEKIT_ISAS)
  add_test(NAME engine.${isa} COMMAND engine_tests --gtest_filter=-*HostRunner*:*Gpu*)
  set_tests_properties(engine.${isa} PROPERTIES ENVIRONMENT ROPEKIT_CPU_ISA=${isa})
endforeach()
add_test(NAME engine.host_runner COMMAND engine_tests --gtest_filter=*HostRunner*)
add_test(NAME engine.gpu COMMAND engine_tests --gtest_filter=*Gpu*)
set_tests_properties(engine.gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")

# Its own folder comes first in the search for headers.
add_executable(program_of_0_1_0 release_0_1_0/program.c)
target_include_directories(program_of_0_1_0 BEFORE PRIVATE release_0_1_0)
target_link_libraries(program_of_0_1_0 PRIVATE ropekit ropekit_flags m)
add_test(NAME program_of_0_1_0 COMMAND program_of_0_1_0)

if(ROPEKIT_HAS_CUDA AND NOT ROPEKIT_SANITIZE)
  add_executable(device_header_tests device_header/bits_test.cu)
  set_target_properties(device_header_tests PROPERTIES CUDA_STANDARD 17)
  target_compile_definitions(device_header_tests PRIVATE
                             ROPEKIT_INCLUDE_FOLDER="${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(device_header_tests PRIVATE ropekit GTest::gtest_main CUDA::nvrtc)
  add_dependencies(cuda_tests device_header_tests)
  add_test(NAME device_header COMMAND device_header_tests)
endif()
