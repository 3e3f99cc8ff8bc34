#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(ExtendedDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(TablesPerHeadDecode, ropekit::test::HostQueue);
