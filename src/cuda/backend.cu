#include "cuda/backend.hpp"
#include "cuda/queue.cuh"
#include "cuda/schedule.hpp"

namespace ropekit::gpu {

void rotate(const core::Job& job, const DeviceTraits* traits) {
  Queue queue(job);
  schedule_rotation(job, traits != nullptr ? *traits : queue.traits(), queue);
}

void shift(core::Job& job, void* workspace) {
  Queue queue(job);
  if (!has_work(job.problem)) return;
  const size_t bytes = core::SlotSet::bytes_for(job.problem.tokens.count);
  schedule_shift(job, workspace != nullptr ? workspace : queue.allocate(bytes), queue);
}

void write_tables(const core::Job& job, const core::TableOutput& output) {
  Queue queue(job);
  schedule_tables(job, output, queue);
}

void norm_backward(const core::Job& job, const core::NormBackward& backward) {
  Queue queue(job);
  schedule_norm_backward(job, backward, queue);
}

int loaded_architecture() {
  cudaFuncAttributes attributes{};
  const cudaError_t result = cudaFuncGetAttributes(&attributes, run_kernel<TableKernel>);
  if (result != cudaSuccess) {
    (void)cudaGetLastError();
    core::fail(ROPEKIT_DEVICE_ERROR, "CUDA could not load kernels built for ", architectures(),
               ": ", cudaGetErrorString(result));
  }
  return attributes.ptxVersion;
}

}  // namespace ropekit::gpu
