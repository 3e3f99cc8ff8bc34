#include "engine/host_runner.hpp"

namespace ropekit::test {

void HostQueue::rotate_fused(const core::Job& job) { cuda::schedule_rotation<true>(job, *this); }

}  // namespace ropekit::test
