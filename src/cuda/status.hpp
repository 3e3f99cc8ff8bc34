// Turns a failure of the CUDA runtime into the library's error.
#pragma once

#include <cuda_runtime_api.h>

#include "core/error.hpp"

namespace ropekit::gpu {

inline void succeed(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  (void)cudaGetLastError();
  core::fail(ROPEKIT_DEVICE_ERROR, "CUDA could not ", action, ": ", cudaGetErrorString(result));
}

// Lets this thread allocate while a graph is being captured, as the first call of a process may.
class RelaxedCapture {
 public:
  RelaxedCapture() { succeed(cudaThreadExchangeStreamCaptureMode(&mode_), "start"); }
  ~RelaxedCapture() { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace ropekit::gpu
