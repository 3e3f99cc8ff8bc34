// The C functions that concern no single call.
#include "api/boundary.hpp"
#include "cpu/isa.hpp"
#include "cpu/threads.hpp"
#include "cuda/device.hpp"
#include "cuda/projection/gemm.hpp"

using namespace ropekit;
using namespace ropekit::api;

ropekit_tensor ropekit_dense(const void* data, int32_t dtype, int32_t ndim, const int64_t* shape) {
  ropekit_tensor tensor{.data = const_cast<void*>(data), .dtype = dtype, .ndim = ndim};
  if (ndim > 0 && shape == nullptr) tensor.ndim = -1;
  // The call that gets a malformed view refuses it.
  if (tensor.ndim > ROPEKIT_MAX_DIMS) return tensor;
  uint64_t stride = 1;
  for (int32_t dim = tensor.ndim; dim > 0; --dim) {
    tensor.shape[dim - 1] = shape[dim - 1];
    tensor.strides[dim - 1] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[dim - 1]);
  }
  return tensor;
}

ropekit_status ropekit_check(int32_t cuda_index) {
  return guarded([&] { gpu::raise_recorded_fault(cuda_index); });
}

ropekit_status ropekit_synchronize(int32_t cuda_index) {
  return guarded([&] {
    gpu::wait_for(cuda_index);
    gpu::raise_recorded_fault(cuda_index);
  });
}

ropekit_status ropekit_preload(int32_t cuda_index) {
  return guarded([&] { gpu::preload(cuda_index); });
}

ropekit_status ropekit_set_num_threads(int32_t count) {
  return guarded([&] { cpu::set_thread_count(count); });
}

ropekit_status ropekit_get_info(ropekit_info* info) {
  return guarded([&] {
    write_struct(info, "info",
                 {.version = ROPEKIT_VERSION,
                  .cpu_isa = cpu::isa_name(cpu::current_isa()),
                  .cpu_isas = cpu::compiled_isas(),
                  .cuda_architectures = gpu::architectures(),
                  .cuda_devices = gpu::device_count(),
                  .num_threads = cpu::thread_count(),
                  .cutlass_version = gpu::cutlass_version()});
  });
}
