#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(Fused, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(Extended, ropekit::test::HostQueue);
