#include "cuda/launch.hpp"
#include "cuda/queue.cuh"

ROPEKIT_INSTANTIATE(PlainDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(StoreDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(NormDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(SequenceDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(Float32WeightDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(TablesDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(AxesDecode, ropekit::gpu::Queue);
ROPEKIT_INSTANTIATE(SegmentDecode, ropekit::gpu::Queue);
