// Runs a kernel on a real GPU.
//
// A kernel is a struct. Its `run` calls block.each_thread(f), which runs f(context, state) on every
// thread, with block.sync() in between. All that a thread keeps from one f to the next is in its
// State. So the tests can run the same code on the host, one thread at a time.
#pragma once

#include "cuda/device.hpp"
#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

template <class State, bool kIsLatencyBound>
class DeviceBlock {
 public:
  __device__ explicit DeviceBlock(char* shared)
      : context_{{threadIdx.x, threadIdx.y, threadIdx.z},
                 {blockIdx.x, blockIdx.y, blockIdx.z},
                 {blockDim.x, blockDim.y, blockDim.z},
                 {gridDim.x, gridDim.y, gridDim.z},
                 shared} {}

  __device__ Dim3 index() const { return context_.block; }
  __device__ Dim3 size() const { return context_.block_size; }
  __device__ Dim3 grid_size() const { return context_.grid_size; }

  template <class Body>
  __device__ __forceinline__ void each_thread(const Body& body) {
    body(context_, state_);
  }
  __device__ void sync() const { __syncthreads(); }

  // Of the kCount values at select(state), over runs of `lanes` threads.
  template <int kCount, class Select>
  __device__ __forceinline__ void sum_across_lanes(uint32_t lanes, const Select& select) {
    auto* values = select(state_);
    // For a decode step's heads of 128. Two rounds of three shuffles add in the same order as four
    // rounds of one, and wait half as often.
    if (kIsLatencyBound && !core::unlikely(lanes != 16)) {
#pragma unroll
      for (int distance = 1; distance < 16; distance *= 4) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const auto at = [&](int lane) {
            return __shfl_xor_sync(~0U, values[i], lane * distance);
          };
          values[i] = (values[i] + at(1)) + (at(2) + at(3));
        }
      }
      return;
    }
    device::sum_across_lanes<kCount>(values, lanes);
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
  ThreadContext context_;
  State state_;
};

template <class Kernel>
concept LatencyBound = Kernel::kIsLatencyBound;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kMaxThreads, Kernel::kMinBlocks)
    run_kernel(const __grid_constant__ typename Kernel::Call call) {
  extern __shared__ __align__(device::kMaxAccessBytes) char shared[];
  DeviceBlock<typename Kernel::State, LatencyBound<Kernel>> block(shared);
  Kernel::run(call, block);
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
  void launch(const LaunchShape& shape, const typename Kernel::Call& call) const {
    static_assert(sizeof call <= 4096, "CUDA's limit on parameters");
    (void)kRegistered<Kernel>;
    start(reinterpret_cast<const void*>(run_kernel<Kernel>), shape, &call);
  }
};

}  // namespace ropekit::gpu
