#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(ExtendedDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(TablesPerHead, ropekit::test::HostQueue);
