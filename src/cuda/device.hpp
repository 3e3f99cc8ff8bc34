// The CUDA runtime, as the rest of the library sees it. Without CUDA, every use is refused.
#pragma once

#include "cuda/context.hpp"
#include "cuda/fault_record.hpp"
#include "cuda/plan.hpp"

namespace ropekit::gpu {

struct ContextState;

// Makes a device current for its lifetime, and queues work on one of its streams.
class Launcher {
 public:
  Launcher(int32_t device, void* stream);
  ~Launcher();
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  [[nodiscard]] const DeviceTraits& traits() const;
  [[nodiscard]] FaultRecord* faults() const;

  // Raises and clears a fault that a kernel has recorded on this device. During a capture it does
  // nothing, since an error would ruin the graph.
  void raise_earlier_fault() const;

  // Memory for the work that this launcher queues, and that is freed after it. At most one call.
  void* allocate(size_t bytes);
  void fill_bytes(void* data, int value, size_t bytes) const;

  // Starts a __global__ function of one parameter. It may start while earlier kernels still run, so
  // it must wait for them itself, before any global access.
  void start(const void* kernel, const LaunchShape& shape, const void* parameter) const;

 private:
  ContextGuard context_;
  [[maybe_unused]] void* stream_;  // unused in a build without CUDA
  [[maybe_unused]] const ContextState* state_ = nullptr;
  [[maybe_unused]] void* allocation_ = nullptr;
};

int device_count();  // 0 without a driver
const char* architectures();

// Returns true, so that it can initialise a static variable.
bool register_kernel(const void* kernel, bool needs_hopper = false) noexcept;
// Loads the registered kernels. A negative `device` stands for the current one.
void preload(int32_t device);

// A negative `device` stands for all that have been used.
void raise_recorded_fault(int32_t device);
void wait_for(int32_t device);

}  // namespace ropekit::gpu
