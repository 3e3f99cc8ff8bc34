target_sources(ropekit_objects PRIVATE src/cpu/backend.cpp src/cpu/isa.cpp src/cpu/threads.cpp)

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
target_link_libraries(ropekit_objects PUBLIC Threads::Threads)
if(OpenMP_CXX_FOUND)
  target_link_libraries(ropekit_objects PUBLIC OpenMP::OpenMP_CXX)
else()
  message(STATUS "OpenMP was not found: CPU calls run on one thread, or on the caller's pool")
endif()

ropekit_build_per_isa(kernels src/cpu/kernels.cpp)
