// Instantiates the backward kernels.
#include "cuda/queue.cuh"

namespace ropekit::cuda {

void norm_backward(const core::Job& job, const core::NormBackward& backward) {
  Queue queue(job);
  schedule_norm_backward(job, backward, queue);
}

}  // namespace ropekit::cuda
