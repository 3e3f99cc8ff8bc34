#include "cuda/context.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "cuda/status.hpp"

namespace ropekit::gpu {
namespace {

// The runtime has no calls for contexts. The driver's are looked up on first use, so that the
// library loads where there is no driver.
class Driver {
  static void* open() {
    int count = 0;
    succeed(cudaGetDeviceCount(&count), "start");  // this initialises the driver, and no context
    return dlopen("libcuda.so.1", RTLD_NOW);
  }

  template <class Function>
  Function* find(const char* name) const {
    void* address = library_ != nullptr ? dlsym(library_, name) : nullptr;
    if (address == nullptr) core::fail(ROPEKIT_DEVICE_ERROR, "the CUDA driver has no ", name);
    return reinterpret_cast<Function*>(address);
  }

  void* library_ = open();

 public:
// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is declared
#define ROPEKIT_FIND(member, symbol) decltype(symbol)* member = find<decltype(symbol)>(#symbol)
  ROPEKIT_FIND(error_string, cuGetErrorString);
  ROPEKIT_FIND(get_device, cuDeviceGet);
  ROPEKIT_FIND(current_context, cuCtxGetCurrent);
  ROPEKIT_FIND(current_device, cuCtxGetDevice);
  ROPEKIT_FIND(context_id, cuCtxGetId);
  ROPEKIT_FIND(push, cuCtxPushCurrent_v2);
  ROPEKIT_FIND(pop, cuCtxPopCurrent_v2);
  ROPEKIT_FIND(primary_state, cuDevicePrimaryCtxGetState);
  ROPEKIT_FIND(retain_primary, cuDevicePrimaryCtxRetain);

  void check(CUresult result, int32_t device) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = "unknown error";
    error_string(result, &reason);
    core::fail(ROPEKIT_DEVICE_ERROR, "CUDA could not select cuda:", device, ": ", reason);
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// It is retained once, as the runtime does, and again after a reset has made it inactive.
CUcontext primary_context(int32_t index) {
  static std::mutex mutex;
  static std::map<CUdevice, CUcontext> retained;
  const std::lock_guard lock(mutex);
  const Driver& cu = driver();
  CUdevice device = 0;
  unsigned flags = 0;
  int active = 0;
  cu.check(cu.get_device(&device, index), index);
  cu.check(cu.primary_state(device, &flags, &active), index);
  CUcontext& context = retained[device];
  if (context == nullptr || active == 0) cu.check(cu.retain_primary(&context, device), index);
  return context;
}

}  // namespace

ContextGuard::ContextGuard(int32_t device) {
  const Driver& cu = driver();
  unsigned long long id = 0;
  CUcontext context = nullptr;
  CUdevice current = 0;
  // Asked about no context, the driver would give an error, which compute-sanitizer reports.
  if (cu.current_context(&context) != CUDA_SUCCESS || context == nullptr ||
      cu.current_device(&current) != CUDA_SUCCESS || current != device ||
      cu.context_id(nullptr, &id) != CUDA_SUCCESS) {
    CUcontext primary = primary_context(device);
    cu.check(cu.context_id(primary, &id), device);
    cu.check(cu.push(primary), device);
    pushed_ = true;
  }
  id_ = id;
}

ContextGuard::~ContextGuard() {
  CUcontext popped = nullptr;
  if (pushed_) driver().pop(&popped);
}

}  // namespace ropekit::gpu
