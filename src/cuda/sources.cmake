target_sources(ropekit_objects PRIVATE src/cuda/access.cpp src/cuda/plan.cpp)
if(ROPEKIT_HAS_CUDA)
  file(GLOB launches CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu)
  target_sources(ropekit_objects PRIVATE src/cuda/context.cpp src/cuda/device.cpp ${launches})
  # The static runtime opens the driver on first use, so the library loads where there is none.
  target_link_libraries(ropekit_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9]+[a-z]?)(-.*)?$" "sm_\\1" OUTPUT_VARIABLE names)
  list(JOIN names " " names)
  set_property(SOURCE src/cuda/device.cpp PROPERTY COMPILE_DEFINITIONS
               ROPEKIT_CUDA_ARCHITECTURES="${names}")
else()
  target_sources(ropekit_objects PRIVATE src/cuda/absent.cpp)
endif()

target_sources(ropekit_objects PRIVATE src/cuda/projection/epilogue.cpp src/cuda/projection/plan.cpp
                                       src/cuda/projection/project.cpp)
if(TARGET ropekit_cutlass)
  # A target of its own, since it is compiled for one architecture alone.
  add_library(ropekit_projection OBJECT src/cuda/projection/gemm.cu)
  set_target_properties(ropekit_projection PROPERTIES CUDA_ARCHITECTURES OFF)
  target_include_directories(ropekit_projection PRIVATE include src)
  target_link_libraries(ropekit_projection PRIVATE ropekit_flags ropekit_cutlass)
  set(ROPEKIT_PROJECTION_OBJECTS $<TARGET_OBJECTS:ropekit_projection>)
  target_link_libraries(ropekit_objects INTERFACE ${ROPEKIT_PROJECTION_OBJECTS})
else()
  target_sources(ropekit_objects PRIVATE src/cuda/projection/absent.cpp)
endif()
