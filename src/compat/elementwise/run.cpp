#include "compat/elementwise/run.hpp"

#include "api/boundary.hpp"
#include "compat/elementwise/loops.hpp"
#include "cuda/context.hpp"

namespace ropekit::compat {

void check_stream(Device stream_device, Device tensor_device) {
  const bool on_cpu = tensor_device.type == ROPEKIT_CPU;
  core::require(
      stream_device.type == ROPEKIT_CPU || (!on_cpu && stream_device.index == tensor_device.index),
      "stream must belong to the tensors' device, but is of cuda:", stream_device.index);
}

void run_graph(const ropekit_detail_graph& graph, const ropekit_tensor* operands, Stream stream) {
  const std::optional<ropekit_detail_loops> loops = plan_loops(graph, operands);
  const Device device = operands[0].device;
  check_stream(stream.device, device);
  if (!loops) return;
  if (device.type == ROPEKIT_CPU) return run_on_cpu(graph, *loops);

  if (graph.launch == nullptr) {
    core::fail(ROPEKIT_DEVICE_ERROR, "the tensors are on cuda:", device.index,
               ", but a graph runs on a GPU only if nvcc compiled it, and this one was not");
  }
  // The kernel may belong to the caller's copy of the CUDA runtime, so the graph starts it itself.
  const gpu::ContextGuard context(device.index);
  if (const char* failure = graph.launch(&*loops, graph.scalars, stream.handle)) {
    core::fail(ROPEKIT_DEVICE_ERROR, "an element-wise launch failed: ", failure);
  }
}

}  // namespace ropekit::compat

ropekit_status ropekit_detail_run_graph(const ropekit_detail_graph* graph,
                                        const ropekit_tensor* operands,
                                        ropekit_device stream_device, void* stream) {
  namespace api = ropekit::api;
  return api::guarded([&] {
    ropekit::compat::run_graph(api::read_struct(graph, "graph"),
                               &api::pointee(operands, "operands"), {stream_device, stream});
  });
}
