#include "engine/host_runner.hpp"

namespace ropekit::test {

void HostQueue::norm_backward(const core::Job& job, const core::NormBackward& backward) {
  cuda::schedule_norm_backward(job, backward, *this);
}

}  // namespace ropekit::test
