target_sources(ropekit_objects PRIVATE src/cpu/backend.cpp src/cpu/isa.cpp src/cpu/plan.cpp
               src/cpu/threads.cpp)

find_package(Threads REQUIRED)
target_link_libraries(ropekit_objects PUBLIC Threads::Threads)
set(ROPEKIT_HAS_OPENMP OFF)
if(ROPEKIT_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  set(ROPEKIT_HAS_OPENMP ${OpenMP_CXX_FOUND})
endif()
if(ROPEKIT_HAS_OPENMP)
  target_link_libraries(ropekit_objects PUBLIC OpenMP::OpenMP_CXX)
else()
  message(STATUS "ropekit: without OpenMP, CPU calls run on one thread or on the caller's pool")
endif()

ropekit_build_per_isa(kernels src/cpu/kernels.cpp)
