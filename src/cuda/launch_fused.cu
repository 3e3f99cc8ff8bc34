// Instantiates the fused kernels, in a file of their own so that they build in parallel.
#include "cuda/queue.cuh"

namespace ropekit::cuda {

void launch_fused(const core::Job& job, Queue& queue) { schedule_rotation<true>(job, queue); }

void rotate_fused(const core::Job& job) {
  Queue queue(job);
  launch_fused(job, queue);
}

}  // namespace ropekit::cuda
