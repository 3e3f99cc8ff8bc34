#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(LayerNorm, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(NormAfter, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(Segment, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(Latent, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(Quantized, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(TablesPerHead, ropekit::gpu::Queue);
