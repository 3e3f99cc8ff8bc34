#include "engine/host_runner.hpp"

namespace ropekit::test {

void HostQueue::rotate_plain(const core::Job& job) { cuda::schedule_rotation<false>(job, *this); }

void HostQueue::write_tables(const core::Job& job, const core::TableOutput& output) {
  cuda::schedule_tables(job, output, *this);
}

}  // namespace ropekit::test
