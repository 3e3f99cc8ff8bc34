#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(FusedBackward, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(GeneralBackward, ropekit::test::HostQueue);
