#include "cuda/launch.hpp"
#include "engine/host_runner.hpp"

ROPEKIT_INSTANTIATE(PlainDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(StoreDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(NormDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(SequenceDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(Float32WeightDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(TablesDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(AxesDecode, ropekit::test::HostQueue);
ROPEKIT_INSTANTIATE(SegmentDecode, ropekit::test::HostQueue);
