#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(FusedBackward, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(GeneralBackward, ropekit::gpu::Queue);
