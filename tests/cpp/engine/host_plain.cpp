#include "engine/host_runner.hpp"

namespace ropekit::test {

void HostQueue::rotate_plain(const core::Job& job) { cuda::schedule_rotation<false>(job, *this); }

void HostQueue::find_distinct_slots(core::Job& job, void* workspace) {
  cuda::schedule_distinct_slots(job, workspace, *this);
}

void HostQueue::write_tables(const core::Job& job, const core::TableOutput& output) {
  cuda::schedule_tables(job, output, *this);
}

}  // namespace ropekit::test
