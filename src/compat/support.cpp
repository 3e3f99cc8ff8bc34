// The small services of ropekit/compat/abi.h.
#include "api/boundary.hpp"
#include "compat/elementwise/run.hpp"
#include "core/tensors.hpp"
#include "ropekit/compat/abi.h"

using ropekit::api::guarded;

void ropekit_detail_set_last_error(const char* message) {
  guarded([&] { ropekit::core::fail(ROPEKIT_INVALID_VALUE, message); });
}

const char* ropekit_detail_dtype_name(int32_t dtype) { return ropekit::core::dtype_name(dtype); }

ropekit_status ropekit_detail_check_stream(ropekit_device stream_device,
                                           ropekit_device tensor_device) {
  return guarded([&] { ropekit::compat::check_stream(stream_device, tensor_device); });
}
