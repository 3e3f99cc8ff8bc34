// Runs a kernel's phases on a real GPU.
#pragma once

#include "cuda/backend.hpp"
#include "cuda/device.hpp"
#include "cuda/schedule.hpp"

namespace ropekit::cuda {

template <class Registers>
class DeviceBlock {
 public:
  __device__ explicit DeviceBlock(char* shared)
      : where_{{threadIdx.x, threadIdx.y, threadIdx.z},
               {blockIdx.x, blockIdx.y, blockIdx.z},
               {blockDim.x, blockDim.y, blockDim.z},
               {gridDim.x, gridDim.y, gridDim.z},
               shared} {}

  __device__ Dim3 index() const { return where_.block; }
  __device__ Dim3 size() const { return where_.block_size; }
  __device__ Dim3 grid_size() const { return where_.grid_size; }

  template <class Phase>
  __device__ __forceinline__ void last_phase(const Phase& phase) {
    phase(where_, registers_);
  }
  template <class Phase>
  __device__ __forceinline__ void phase(const Phase& phase) {
    last_phase(phase);
    barrier();
  }
  __device__ void barrier() const { __syncthreads(); }

  // Replaces each of the kCount values at select(registers) by its sum over the threads that differ
  // only in x. Their number must be a power of two, and at most a warp.
  template <int kCount, class Select>
  __device__ __forceinline__ void add_along_x(const Select& select) {
    auto* values = select(registers_);
#pragma unroll
    for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= where_.block_size.x) return;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(~0U, values[i], distance);
    }
  }

  // With dependent launch, a kernel starts while the one before it still runs. Every thread waits
  // here before its first global access. Loads through __restrict__ or __ldg could be moved above
  // the wait, so the kernels use neither.
  __device__ void wait_for_earlier_kernels() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }

  // Only after the wait, so that what a later kernel does before its own wait comes after all
  // kernels but this one. A kernel that ends at once is faster without it.
  __device__ void let_later_kernels_start() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

 private:
  Where where_;
  Registers registers_;
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kMostThreads, Kernel::kLeastBlocks)
    run_kernel(const __grid_constant__ typename Kernel::Parameters parameters) {
  extern __shared__ __align__(kWidestAccess) char shared[];
  DeviceBlock<typename Kernel::Registers> block(shared);
  Kernel::run(parameters, block);
}

// Naming this for a kernel adds the kernel to those that `preload` loads.
template <class Kernel>
inline const bool kRegistered = register_kernel(reinterpret_cast<const void*>(run_kernel<Kernel>));

class Queue : public Launcher {
 public:
  explicit Queue(const core::Job& job) : Launcher(job.device.index, job.stream) {
    raise_earlier_fault();
  }

  template <class Kernel>
  void launch(const LaunchShape& shape, const typename Kernel::Parameters& parameters) const {
    static_assert(sizeof parameters <= 4096, "CUDA's limit on parameters");
    (void)kRegistered<Kernel>;
    start(reinterpret_cast<const void*>(run_kernel<Kernel>), shape, &parameters);
  }
};

void launch_fused(const core::Job& job, Queue& queue);

}  // namespace ropekit::cuda
