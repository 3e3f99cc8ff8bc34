#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(General, ropekit::gpu::Queue);
