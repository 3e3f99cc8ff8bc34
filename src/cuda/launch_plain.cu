#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(Plain, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(Shift, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(GeneralPlain, ropekit::gpu::Queue);
