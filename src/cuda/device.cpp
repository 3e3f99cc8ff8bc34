#include "cuda/device.hpp"

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string>
#include <string_view>

#include "core/error.hpp"
#include "cuda/backend.hpp"

namespace ropekit::cuda {
namespace {

constexpr int32_t kMostDevices = 64;

struct DeviceState {
  std::mutex mutex;
  std::atomic<bool> prepared = false;
  std::atomic<bool> announced = false;
  DeviceTraits traits{};
  bool dependent_launch = false;
  FaultRecord* faults = nullptr;  // mapped at the same address on the device; never freed
};

std::array<DeviceState, kMostDevices> states;

void succeed(cudaError_t result, const char* action) {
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

void prepare(DeviceState& state, int32_t device) {
  const std::lock_guard lock(state.mutex);
  if (state.prepared) return;
  const RelaxedCapture relaxed;
  succeed(cudaSetDevice(device), "select the device");
  succeed(
      cudaDeviceGetAttribute(&state.traits.multiprocessors, cudaDevAttrMultiProcessorCount, device),
      "describe the device");
  // Code built for an older architecture has no wait instruction, even when a newer GPU runs it.
  const char* setting = std::getenv("ROPEKIT_DEPENDENT_LAUNCH");
  state.dependent_launch =
      loaded_architecture() >= 90 && (setting == nullptr || std::string_view(setting) != "0");

  void* record = nullptr;
  succeed(cudaHostAlloc(&record, sizeof(FaultRecord), cudaHostAllocMapped | cudaHostAllocPortable),
          "allocate the fault record");
  state.faults = new (record) FaultRecord{};
  state.prepared = true;
}

bool holds_fault(const DeviceState& state) {
  return state.prepared && std::atomic_ref(state.faults->ready).load() != 0;
}

template <class Action>
void for_used_devices(int32_t device, const Action& action) {
  core::require(device < 0 || device < device_count(),
                "device must be below the CUDA device count, ", device_count(), ", but got ",
                device);
  for (int32_t index = 0; index < kMostDevices; ++index) {
    if (device < 0 ? states[index].prepared.load() : index == device) action(index);
  }
}

}  // namespace

Launcher::Launcher(int32_t device, void* stream) : device_(device), stream_(stream) {
  core::require(device >= 0 && device < kMostDevices, "a CUDA device's index must lie in [0, ",
                kMostDevices, "), but got ", device);
  succeed(cudaGetDevice(&previous_device_), "start");
  try {
    if (!states[device].prepared) prepare(states[device], device);
    if (device != previous_device_) succeed(cudaSetDevice(device), "select the device");
  } catch (...) {
    if (device != previous_device_) (void)cudaSetDevice(previous_device_);
    throw;
  }
}

Launcher::~Launcher() {
  if (device_ != previous_device_) (void)cudaSetDevice(previous_device_);
}

const DeviceTraits& Launcher::traits() const { return states[device_].traits; }
FaultRecord* Launcher::faults() const { return states[device_].faults; }

void Launcher::start(const void* kernel, const LaunchShape& shape, const void* parameter) const {
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = {shape.grid.x, shape.grid.y, shape.grid.z},
                                  .blockDim = {shape.block.x, shape.block.y, shape.block.z},
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(stream_),
                                  .attrs = &early_start,
                                  .numAttrs = states[device_].dependent_launch ? 1U : 0U};
  void* argument = const_cast<void*>(parameter);
  succeed(cudaLaunchKernelExC(&config, kernel, &argument), "launch the kernel");
}

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  (void)cudaGetLastError();
  return 0;
}

const char* architectures() { return ROPEKIT_CUDA_ARCHITECTURES; }

void raise_recorded_fault(int32_t device) {
  for_used_devices(device, [](int32_t index) {
    DeviceState& state = states[index];
    const std::lock_guard lock(state.mutex);
    if (!holds_fault(state)) return;
    const core::Fault fault = state.faults->fault;
    std::atomic_ref(state.faults->ready).store(0);
    state.announced = false;
    std::atomic_ref(state.faults->claimed).store(0);
    core::raise(fault, ("an earlier call on cuda:" + std::to_string(index) + " failed: ").c_str());
  });
}

void wait_for(int32_t device) {
  for_used_devices(device, [](int32_t index) {
    const Launcher current(index, nullptr);
    succeed(cudaDeviceSynchronize(), "finish the device's work");
  });
}

bool has_unannounced_fault(int32_t device) {
  if (device < 0 || device >= kMostDevices) return false;
  return holds_fault(states[device]) && !states[device].announced.exchange(true);
}

}  // namespace ropekit::cuda
