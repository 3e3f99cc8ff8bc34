// Instantiates the plain kernels, in a file of their own so that they build in parallel.
#include "cuda/queue.cuh"

namespace ropekit::cuda {

void rotate_plain(const core::Job& job) {
  Queue queue(job);
  schedule_rotation<false>(job, queue);
}

}  // namespace ropekit::cuda
