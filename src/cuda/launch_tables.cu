// Instantiates the table kernel, which is also the smallest one to ask what code the device loads.
#include "core/error.hpp"
#include "cuda/queue.cuh"

namespace ropekit::cuda {

void write_tables(const core::Job& job, const core::TableOutput& output) {
  Queue queue(job);
  schedule_tables(job, output, queue);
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
