// The CUDA back end of a build that found no nvcc: it refuses everything.
#include "core/error.hpp"
#include "cuda/backend.hpp"
#include "cuda/device.hpp"

namespace ropekit::gpu {
namespace {

[[noreturn]] void refuse() {
  core::fail(ROPEKIT_DEVICE_ERROR,
             "a CUDA device was asked for, but this ropekit was built without CUDA; ",
             "build it again with nvcc on the PATH");
}

}  // namespace

ContextGuard::ContextGuard(int32_t) { refuse(); }
ContextGuard::~ContextGuard() {}

Launcher::Launcher(int32_t device, void* stream) : context_(device), stream_(stream) {}
Launcher::~Launcher() {}
const DeviceTraits& Launcher::traits() const { refuse(); }
FaultRecord* Launcher::faults() const { refuse(); }
void Launcher::raise_earlier_fault() const { refuse(); }
void Launcher::start(const void*, const LaunchShape&, const void*) const { refuse(); }

void rotate(const core::Job&, const DeviceTraits*) { refuse(); }
void shift(core::Job&, void*) { refuse(); }
void write_tables(const core::Job&, const core::TableOutput&) { refuse(); }
void norm_backward(const core::Job&, const core::NormBackward&) { refuse(); }

int device_count() { return 0; }
const char* architectures() { return ""; }
void preload(int32_t) { refuse(); }
void wait_for(int32_t device) { raise_recorded_fault(device); }
void raise_recorded_fault(int32_t device) {
  if (device >= 0) refuse();
}

}  // namespace ropekit::gpu
