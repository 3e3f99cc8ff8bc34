#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(LayerNorm, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(NormAfter, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(Segment, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(Latent, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(Quantized, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(TablesPerHead, ropekit::test::HostQueue);
