// Instantiates the fused kernels, in a file of their own so that they build in parallel.
#include "cuda/queue.cuh"

namespace ropekit::cuda {

void rotate_fused(const core::Job& job) {
  Queue queue(job);
  schedule_rotation<true>(job, queue);
}

}  // namespace ropekit::cuda
