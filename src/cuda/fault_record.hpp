// Where kernels leave the first fault that they meet. It lives in mapped host memory, so the host
// can look at it without waiting for the GPU.
#pragma once

#include "core/fault.hpp"
#include "core/portable.hpp"

namespace ropekit::gpu {

struct FaultRecord {
  int32_t claimed;  // by the one thread that may write `fault`
  int32_t ready;    // `fault` is complete
  core::Fault fault;

  ROPEKIT_INLINE void record(const core::Fault& found) {
#if defined(__CUDA_ARCH__)
    if (*static_cast<volatile int32_t*>(&claimed) != 0 || atomicCAS(&claimed, 0, 1) != 0) return;
    fault = found;
    __threadfence_system();
    *static_cast<volatile int32_t*>(&ready) = 1;
#else
    if (claimed == 0) *this = {1, 1, found};
#endif
  }
};

}  // namespace ropekit::gpu
