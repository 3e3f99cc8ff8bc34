#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(ExtendedDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(TablesPerHead, ropekit::gpu::Queue);
