// Instantiates the small kernels. One of them also serves to ask what code the device loads.
#include "core/error.hpp"
#include "cuda/queue.cuh"

namespace ropekit::cuda {

void write_tables(const core::Job& job, const core::TableOutput& output) {
  Queue queue(job);
  schedule_tables(job, output, queue);
}

void shift(core::Job& job, void* workspace) {
  Queue queue(job);
  if (!has_data(job.problem)) return;
  const size_t bytes = core::SlotSet::words_for(job.problem.tokens.count) * sizeof(uint64_t);
  schedule_distinct_slots(job, workspace != nullptr ? workspace : queue.allocate(bytes), queue);
  launch_fused(job, queue);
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

}  // namespace ropekit::cuda
