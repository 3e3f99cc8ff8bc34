#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(PlainDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(FusedDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(SegmentedDecode, ropekit::test::HostQueue);
