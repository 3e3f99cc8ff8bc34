// The CUDA runtime, as the rest of the library sees it. Without CUDA, every use is refused.
#pragma once

#include "cuda/fault_record.hpp"
#include "cuda/plan.hpp"

namespace ropekit::cuda {

// Makes a device current for its lifetime, and launches kernels on one of its streams.
class Launcher {
 public:
  Launcher(int32_t device, void* stream);
  ~Launcher();
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  [[nodiscard]] const DeviceTraits& traits() const;
  [[nodiscard]] FaultRecord* faults() const;

  // Starts a __global__ function of one parameter. It may start while earlier kernels still run, so
  // it must wait for them itself, before any global access.
  void start(const void* kernel, const LaunchShape& shape, const void* parameter) const;

 private:
  [[maybe_unused]] int32_t device_;  // in a build without CUDA
  [[maybe_unused]] int32_t previous_device_ = 0;
  [[maybe_unused]] void* stream_;
};

int device_count();  // 0 without a driver
const char* architectures();

// A negative `device` stands for all that have been used.
void raise_recorded_fault(int32_t device);
void wait_for(int32_t device);

// True once for each recorded fault that has not been raised yet.
bool has_unannounced_fault(int32_t device);

}  // namespace ropekit::cuda
