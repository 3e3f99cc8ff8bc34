#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(Plain, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(Shift, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(GeneralPlain, ropekit::test::HostQueue);
