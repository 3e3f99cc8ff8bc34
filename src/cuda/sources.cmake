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
