#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(LayerNormDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(WeightPerHeadDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(NormAfterDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(LatentDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(QuantizedDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(CombinedDecode, ropekit::test::HostQueue);
