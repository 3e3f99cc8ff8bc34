#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(LayerNormDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(WeightPerHeadDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(NormAfterDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(LatentDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(QuantizedDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(CombinedDecode, ropekit::gpu::Queue);
