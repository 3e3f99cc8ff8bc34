// The little of the CUDA runtime that tests need.
#pragma once

#include "ropekit/ropekit.hpp"

#if ROPEKIT_HAS_CUDA
#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#endif

namespace ropekit::test {

inline bool has_gpu() { return info().cuda_devices > 0; }

#if ROPEKIT_HAS_CUDA

inline void succeed(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

using GpuMemory = std::unique_ptr<void, cudaError_t (*)(void*)>;
using GpuStream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;

inline GpuMemory gpu_memory(size_t bytes) {
  void* memory = nullptr;
  succeed(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

inline GpuStream gpu_stream() {
  cudaStream_t stream = nullptr;
  succeed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

// In either direction, after the stream's earlier work. It returns when the bytes have arrived.
inline void copy_bytes(void* to, const void* from, size_t bytes, const GpuStream& stream) {
  succeed(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()));
  succeed(cudaStreamSynchronize(stream.get()));
}

#endif

}  // namespace ropekit::test
