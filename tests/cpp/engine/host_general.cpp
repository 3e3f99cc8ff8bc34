#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(General, ropekit::test::HostQueue);
