#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(Fused, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(Extended, ropekit::gpu::Queue);
