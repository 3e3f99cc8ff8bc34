find_package(GTest REQUIRED)

# Each folder is one test program. It links the objects, so it can reach private functions too.
file(GLOB entries LIST_DIRECTORIES true CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(suite IN LISTS entries)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  if(NOT sources)
    continue()
  endif()
  if(ROPEKIT_HAS_CUDA)
    file(GLOB cuda_sources CONFIGURE_DEPENDS ${suite}/*.cu)
    list(APPEND sources ${cuda_sources})
  endif()
  add_executable(${suite}_tests ${sources})
  target_compile_options(${suite}_tests PRIVATE -O1)  # builds much sooner
  target_include_directories(${suite}_tests PRIVATE .)
  target_link_libraries(${suite}_tests PRIVATE ropekit_objects GTest::gtest_main)
  add_test(NAME ${suite} COMMAND ${suite}_tests)
endforeach()
