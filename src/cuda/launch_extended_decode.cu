#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(ExtendedDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(TablesPerHeadDecode, ropekit::gpu::Queue);
