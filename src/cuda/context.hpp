// Which CUDA context a call runs in.
#pragma once

#include <cstdint>

namespace ropekit::gpu {

// Makes a context of `device` current for its lifetime. One that is current already stays, so a
// green or driver-API context is kept; otherwise it is the device's primary context. cudaSetDevice
// would replace the first kind for good, and would create a context on the device that it restores.
class ContextGuard {
 public:
  explicit ContextGuard(int32_t device);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

  // Never used twice in a process, even after cudaDeviceReset.
  [[nodiscard]] uint64_t id() const { return id_; }

 private:
  [[maybe_unused]] bool pushed_ = false;  // unused in a build without CUDA
  uint64_t id_ = 0;
};

}  // namespace ropekit::gpu
