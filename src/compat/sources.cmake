file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
target_sources(ropekit_objects PRIVATE ${sources})
if(ROPEKIT_HAS_CUDA)
  # Like a user's file, this one gets GPU kernels for its graphs when nvcc compiles it.
  set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/graphs.cpp PROPERTIES LANGUAGE CUDA)
endif()
