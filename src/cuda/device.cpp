#include "cuda/device.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/backend.hpp"
#include "cuda/status.hpp"

namespace ropekit::gpu {

// What the library keeps for each context that it has run in. None of it is ever freed.
struct ContextState {
  uint64_t id;
  int32_t device;
  DeviceTraits traits;
  bool dependent_launch;
  FaultRecord* faults;
  FaultRecord* faults_on_device;
  const ContextState* next;
};

namespace {

std::mutex mutex;  // for adding a context, and for taking a fault
std::atomic<const ContextState*> contexts = nullptr;

template <class Predicate>
const ContextState* find_context(const Predicate& matches) {
  const ContextState* state = contexts.load();
  while (state != nullptr && !matches(*state)) state = state->next;
  return state;
}

// The page is the process's own, and only mapped into the context. Memory from cudaHostAlloc would
// vanish with its context, as in cudaDeviceReset. It is shared, since after a fork a write to a
// private page could move it away from where the GPU writes.
void map_fault_record(ContextState& state) {
  const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* page = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  state.faults = new (page) FaultRecord{};
  void* mapped = nullptr;
  succeed(cudaHostRegister(page, bytes, cudaHostRegisterMapped), "map the fault record");
  succeed(cudaHostGetDevicePointer(&mapped, page, 0), "map the fault record");
  state.faults_on_device = static_cast<FaultRecord*>(mapped);
}

const ContextState& state_of(const ContextGuard& context, int32_t device) {
  const auto is_current = [&](const ContextState& state) { return state.id == context.id(); };
  if (const ContextState* known = find_context(is_current)) return *known;
  const std::lock_guard lock(mutex);
  if (const ContextState* known = find_context(is_current)) return *known;

  const RelaxedCapture relaxed;
  ContextState state{.id = context.id(), .device = device, .next = contexts.load()};
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    succeed(cudaDeviceGetAttribute(&value, name, device), "describe the device");
    return value;
  };
  state.traits = {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                  .is_hopper = attribute(cudaDevAttrComputeCapabilityMajor) == 9};
  // Code built for an older architecture has no wait instruction, even when a newer GPU runs it.
  const char* setting = std::getenv("ROPEKIT_DEPENDENT_LAUNCH");
  state.dependent_launch =
      loaded_architecture() >= 90 && (setting == nullptr || std::string_view(setting) != "0");
  map_fault_record(state);
  contexts = new ContextState(state);
  return *contexts;
}

const ContextState* context_with_fault(int32_t device) {
  return find_context([&](const ContextState& state) {
    return (device < 0 || state.device == device) && std::atomic_ref(state.faults->ready) != 0;
  });
}

// With no `status`, the fault has its own.
void raise_and_clear(int32_t device, std::optional<ropekit_status> status) {
  const std::lock_guard lock(mutex);
  const ContextState* state = context_with_fault(device);
  if (state == nullptr) return;
  const Error error = core::error_for(state->faults->fault);
  std::atomic_ref(state->faults->ready).store(0);
  std::atomic_ref(state->faults->claimed).store(0);
  core::fail(status.value_or(error.status()), "an earlier call on cuda:", state->device,
             " failed: ", error.what(), status ? ". This call did nothing" : "");
}

void check_device_index(int32_t device) {
  core::require(device < 0 || device < device_count(),
                "device must be below the CUDA device count, ", device_count(), ", but got ",
                device);
}

struct RegisteredKernel {
  const void* entry;
  bool needs_hopper;
};

std::vector<RegisteredKernel>& registered_kernels() {
  static std::vector<RegisteredKernel> kernels;
  return kernels;
}

}  // namespace

Launcher::Launcher(int32_t device, void* stream)
    : context_(device), stream_(stream), state_(&state_of(context_, device)) {}

Launcher::~Launcher() {
  if (allocation_ != nullptr) (void)cudaFreeAsync(allocation_, static_cast<cudaStream_t>(stream_));
}

const DeviceTraits& Launcher::traits() const { return state_->traits; }
FaultRecord* Launcher::faults() const { return state_->faults_on_device; }

void Launcher::raise_earlier_fault() const {
  if (context_with_fault(state_->device) == nullptr) return;
  cudaStreamCaptureStatus capture{};
  succeed(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream_), &capture), "query the stream");
  if (capture == cudaStreamCaptureStatusNone) {
    raise_and_clear(state_->device, ROPEKIT_EARLIER_FAULT);
  }
}

void* Launcher::allocate(size_t bytes) {
  succeed(cudaMallocAsync(&allocation_, bytes, static_cast<cudaStream_t>(stream_)),
          "allocate a workspace");
  return allocation_;
}

void Launcher::fill_bytes(void* data, int value, size_t bytes) const {
  succeed(cudaMemsetAsync(data, value, bytes, static_cast<cudaStream_t>(stream_)),
          "clear the workspace");
}

void Launcher::start(const void* kernel, const LaunchShape& shape, const void* parameter) const {
  constexpr uint32_t kDefaultSharedBytes = 48 * 1024;
  if (shape.shared_bytes > kDefaultSharedBytes) {
    succeed(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(shape.shared_bytes)),
            "reserve shared memory");
  }
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = {shape.grid.x, shape.grid.y, shape.grid.z},
                                  .blockDim = {shape.block.x, shape.block.y, shape.block.z},
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(stream_),
                                  .attrs = &early_start,
                                  .numAttrs = state_->dependent_launch ? 1U : 0U};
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

bool register_kernel(const void* kernel, bool needs_hopper) noexcept {
  registered_kernels().push_back({kernel, needs_hopper});
  return true;
}

void preload(int32_t device) {
  check_device_index(device);
  if (device < 0) succeed(cudaGetDevice(&device), "start");
  const Launcher launcher(device, nullptr);
  const RelaxedCapture relaxed;
  cudaFuncAttributes attributes{};
  for (const auto& [entry, needs_hopper] : registered_kernels()) {
    if (needs_hopper && !launcher.traits().is_hopper) continue;
    succeed(cudaFuncGetAttributes(&attributes, entry), "load a kernel");
  }
}

void raise_recorded_fault(int32_t device) {
  check_device_index(device);
  raise_and_clear(device, std::nullopt);
}

void wait_for(int32_t device) {
  check_device_index(device);
  std::set<int32_t> devices;
  if (device >= 0) devices.insert(device);
  for (const ContextState* state = contexts; device < 0 && state != nullptr; state = state->next) {
    devices.insert(state->device);
  }
  for (const int32_t index : devices) {
    const ContextGuard context(index);
    succeed(cudaDeviceSynchronize(), "finish the device's work");
  }
}

}  // namespace ropekit::gpu
