// Element-wise operations, declared as a graph of types and run as one pass over memory.
//
//   using X = Cast<float, Input<0, BFloat16>>;
//   using Axpy = Graph<Cast<BFloat16, Add<Mul<X, Scalar<0>>, Input<1, float>>>>;
//   run<Axpy>(stream, {out}, {x, y}, 0.5F);
//
// A graph runs on a GPU when nvcc compiles the file that calls run.
#pragma once

#include <algorithm>
#include <array>

#include "ropekit/elementwise/cpu.hpp"
#include "ropekit/elementwise/gpu.hpp"
#include "ropekit/error.hpp"
#include "ropekit/tensor.hpp"

// A program may run one graph from both kinds of file, and the linker must not merge the two.
#ifdef __CUDACC__
#define ROPEKIT_DETAIL_TARGETS cpu_and_gpu
#else
#define ROPEKIT_DETAIL_TARGETS cpu_only
#endif

namespace ropekit::elementwise {
namespace detail {
inline namespace ROPEKIT_DETAIL_TARGETS {

// `scalars` must outlive the result.
template <class Graph>
ropekit_detail_graph describe(const typename ProgramOf<Graph>::ScalarValues& scalars) {
  using Program = ProgramOf<Graph>;
  static_assert(Program::kOperands <= ROPEKIT_DETAIL_MAX_OPERANDS,
                "a graph has at most 16 tensors");
  ropekit_detail_graph graph{};
  graph.struct_size = sizeof graph;
  graph.outputs = Program::kOutputs;
  graph.inputs = Program::kInputs;
  graph.dtypes = Program::kDTypes;
  graph.scalars = &scalars;
  set_rows<Program>(graph);
#ifdef __CUDACC__
  graph.launch = launch<Graph>;
#endif
  return graph;
}

}  // namespace ROPEKIT_DETAIL_TARGETS
}  // namespace detail

inline namespace ROPEKIT_DETAIL_TARGETS {

// The outputs have one shape, and the inputs broadcast to it by NumPy's rule. Strides are free. An
// output may be exactly one of the inputs, and otherwise overlaps nothing. The tensors name the
// device, so Stream{} also stands for a GPU's default stream. Throws Error, having written nothing.
template <class Graph, class... Scalars>
void run(Stream stream, const std::array<Tensor, detail::ProgramOf<Graph>::kOutputs>& outputs,
         const std::array<Tensor, detail::ProgramOf<Graph>::kInputs>& inputs, Scalars... scalars) {
  using Program = detail::ProgramOf<Graph>;
  static_assert(sizeof...(Scalars) == Program::kScalars, "give one value for each Scalar");
  std::array<ropekit_tensor, Program::kOperands> operands;
  std::copy(inputs.begin(), inputs.end(),
            std::copy(outputs.begin(), outputs.end(), operands.begin()));
  const auto values = Program::scalars(scalars...);
  const ropekit_detail_graph graph = detail::describe<Graph>(values);
  ropekit::detail::throw_if_failed(
      ropekit_detail_run_graph(&graph, operands.data(), stream.device, stream.handle));
}

}  // namespace ROPEKIT_DETAIL_TARGETS
}  // namespace ropekit::elementwise

#undef ROPEKIT_DETAIL_TARGETS
