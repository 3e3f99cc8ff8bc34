// Runs the graphs of graphs.hpp. nvcc compiles this file in a CUDA build.
#include "compat/graphs.hpp"

#include "api/boundary.hpp"
#include "compat/elementwise/run.hpp"
#include "core/overlap.hpp"
#include "cuda/device.hpp"
#include "ropekit/compat/abi.h"

namespace ropekit::compat {
namespace {

template <class Graph, class... Scalars>
void run(Stream stream, std::initializer_list<ropekit_tensor> operands, const char* const* names,
         Scalars... scalars) {
  const auto values = elementwise::detail::ProgramOf<Graph>::scalars(scalars...);
  ropekit_detail_graph graph = elementwise::detail::describe<Graph>(values);
  graph.names = names;
  run_graph(graph, operands.begin(), stream);
}

// Once for a whole operator, which must not stop between two of its launches.
void raise_earlier_fault(Device device, Stream stream) {
  if (device.type == ROPEKIT_CUDA) gpu::Launcher(device.index, stream.handle).raise_earlier_fault();
}

void muls(const ropekit_tensor& x, float scalar, const ropekit_tensor& out, Stream stream) {
  using graphs::MulsComplex, graphs::MulsFloat;
  constexpr core::TypeSet kTypes{
      core::type_mask({ROPEKIT_FLOAT32, ROPEKIT_FLOAT16, ROPEKIT_BFLOAT16, ROPEKIT_INT16,
                       ROPEKIT_INT32, ROPEKIT_INT64, ROPEKIT_COMPLEX32, ROPEKIT_COMPLEX64}),
      "float32, float16, bfloat16, int16, int32, int64, complex32 or complex64"};
  core::check_tensor(x, "x", kTypes, x.device);
  core::check_tensor(out, "out", kTypes, x.device);
  core::require_alike(out, "out", x, "x");
  raise_earlier_fault(x.device, stream);
  const auto scale = [&](auto graph) {
    const char* const names[] = {"out", "x"};
    run<decltype(graph)>(stream, {out, x}, names, scalar);
  };
  switch (x.dtype) {
    case ROPEKIT_FLOAT16: return scale(MulsFloat<graphs::Float16>{});
    case ROPEKIT_BFLOAT16: return scale(MulsFloat<graphs::BFloat16>{});
    case ROPEKIT_INT16: return scale(graphs::MulsInt16{});
    case ROPEKIT_INT32: return scale(graphs::MulsInt32{});
    case ROPEKIT_INT64: return scale(graphs::MulsInt64{});
    case ROPEKIT_COMPLEX32: return scale(MulsComplex<graphs::Float16>{});
    case ROPEKIT_COMPLEX64: return scale(MulsComplex<float>{});
    default: return scale(MulsFloat<float>{});
  }
}

// The left (0) or right (1) half of each head.
Tensor half(Tensor heads, int side) {
  heads.shape[3] /= 2;
  heads.data =
      static_cast<graphs::BFloat16*>(heads.data) + side * heads.shape[3] * heads.strides[3];
  return heads;
}

// [S, Dh] as [S, 1, Dh], which broadcasts over the batch and the heads.
Tensor for_each_head(const ropekit_tensor& table) {
  return Tensor::strided(table.data, DType::bfloat16, {table.shape[0], 1, table.shape[1]},
                         {table.strides[0], 0, table.strides[1]}, table.device);
}

void rotate_by_steps(const Tensor& x, const ropekit_tables& tables, void* memory, Stream stream) {
  if (x.shape[0] == 0 || x.shape[1] == 0 || x.shape[2] == 0) return;
  const Tensor scratch(memory, DType::bfloat16, {x.shape[0], x.shape[1], x.shape[2], x.shape[3]},
                       x.device);
  run<graphs::Negate>(stream, {half(scratch, 0), half(x, 1)}, nullptr);
  run<graphs::Copy>(stream, {half(scratch, 1), half(x, 0)}, nullptr);
  run<graphs::Multiply>(stream, {x, x, for_each_head(tables.cos)}, nullptr);
  run<graphs::AddProduct>(stream, {x, x, scratch, for_each_head(tables.sin)}, nullptr);
}

void rope_manual(const ropekit_tables& tables, const ropekit_call& call,
                 const ropekit_tensor& scratch) {
  // Each step sees only some of the tensors, and a refusal must come before the first write.
  core::Accesses accesses(call.q.device);
  accesses.writes(scratch, "scratch", core::kDataTypes);
  accesses.reads(call.q, "q", core::kDataTypes);
  accesses.reads(call.k, "k", core::kDataTypes);
  accesses.reads(tables.cos, "cos", core::kDataTypes);
  accesses.reads(tables.sin, "sin", core::kDataTypes);
  accesses.refuse_overlaps();
  const Stream stream{call.q.device, call.stream};
  raise_earlier_fault(call.q.device, stream);
  rotate_by_steps(call.q, tables, scratch.data, stream);
  rotate_by_steps(call.k, tables, scratch.data, stream);
}

}  // namespace
}  // namespace ropekit::compat

using ropekit::api::guarded, ropekit::api::pointee, ropekit::api::read_struct;

ropekit_status ropekit_detail_muls(const ropekit_tensor* x, float scalar, const ropekit_tensor* out,
                                   ropekit_device stream_device, void* stream) {
  return guarded([&] {
    ropekit::compat::muls(pointee(x, "x"), scalar, pointee(out, "out"), {stream_device, stream});
  });
}

ropekit_status ropekit_detail_rope_manual(const ropekit_tables* tables, const ropekit_call* call,
                                          const ropekit_tensor* scratch) {
  return guarded([&] {
    ropekit::compat::rope_manual(read_struct(tables, "tables"), read_struct(call, "call"),
                                 pointee(scratch, "scratch"));
  });
}
