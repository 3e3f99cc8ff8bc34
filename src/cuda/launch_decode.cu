#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(PlainDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(FusedDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(SegmentedDecode, ropekit::gpu::Queue);
