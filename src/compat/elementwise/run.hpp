// The library's side of ropekit/elementwise.hpp.
#pragma once

#include "ropekit/elementwise/abi.h"
#include "ropekit/tensor.hpp"

namespace ropekit::compat {

// Refuses a stream of one GPU for tensors that lie elsewhere.
void check_stream(Device stream_device, Device tensor_device);

void run_graph(const ropekit_detail_graph& graph, const ropekit_tensor* operands, Stream stream);

}  // namespace ropekit::compat
