#include "compat/elementwise/loops.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "core/error.hpp"
#include "core/overlap.hpp"

namespace ropekit::compat {
namespace {

using core::require, core::shape_of;

// Dimensions are matched from the last one, as in NumPy.
bool broadcasts_to(const ropekit_tensor& input, const ropekit_tensor& output) {
  const int missing = output.ndim - input.ndim;
  return missing >= 0 &&
         std::equal(input.shape, input.shape + input.ndim, output.shape + missing,
                    [](int64_t size, int64_t wanted) { return size == wanted || size == 1; });
}

void check_operands(const ropekit_detail_graph& graph, const ropekit_tensor* operands) {
  const ropekit_tensor& first = operands[0];
  const ropekit_tensor* const inputs = operands + graph.outputs;
  core::Accesses accesses(first.device);
  std::array<std::string, ROPEKIT_DETAIL_MAX_OPERANDS> names;
  for (int i = 0; i < graph.outputs + graph.inputs; ++i) {
    const ropekit_tensor& tensor = operands[i];
    const bool is_output = i < graph.outputs;
    names[i] = graph.names != nullptr ? graph.names[i]
               : is_output            ? "output " + std::to_string(i)
                                      : "input " + std::to_string(i - graph.outputs);
    const char* name = names[i].c_str();
    const core::TypeSet type{core::type_mask({graph.dtypes[i]}), core::dtype_name(graph.dtypes[i])};
    core::check_tensor(tensor, name, type, first.device);
    require(is_output ? core::same_shape(tensor, first) : broadcasts_to(tensor, first), name,
            is_output ? " must have" : " must broadcast to", " the shape of ", names[0], ", ",
            shape_of(first), ", but has shape ", shape_of(tensor));
    const auto is_same_view = [&](const auto& output) { return core::identical(tensor, output); };
    if (is_output) {
      accesses.writes(tensor, name, type);
    } else if (std::none_of(operands, inputs, is_same_view)) {
      accesses.reads(tensor, name, type);
    }
  }
  accesses.refuse_overlaps();
}

}  // namespace

std::optional<ropekit_detail_loops> plan_loops(const ropekit_detail_graph& graph,
                                               const ropekit_tensor* operands) {
  check_operands(graph, operands);
  const ropekit_tensor& first = operands[0];
  const int count = graph.outputs + graph.inputs;

  // Follow the first output's memory order, so that a transposed call is as fast as a plain one.
  std::array<int, ROPEKIT_MAX_DIMS> order{};
  auto* order_end = order.begin();
  for (int dim = 0; dim < first.ndim; ++dim) {
    if (first.shape[dim] == 0) return std::nullopt;
    if (first.shape[dim] > 1) *order_end++ = dim;
  }
  std::stable_sort(order.begin(), order_end, [&](int a, int b) {
    return std::abs(first.strides[a]) < std::abs(first.strides[b]);
  });

  ropekit_detail_loops loops{.ndim = 0, .shape = {1}};
  for (int i = 0; i < count; ++i) loops.data[i] = static_cast<char*>(operands[i].data);
  for (const auto* dim = order.begin(); dim != order_end; ++dim) {
    const int inner = loops.ndim - 1;
    bool continues_inner = inner >= 0;
    for (int i = 0; i < count; ++i) {
      const int64_t stride = core::stride_of(operands[i], *dim - (first.ndim - operands[i].ndim)) *
                             core::element_bytes(operands[i].dtype);
      loops.byte_strides[loops.ndim][i] = stride;
      continues_inner =
          continues_inner && stride == loops.byte_strides[inner][i] * loops.shape[inner];
    }
    if (continues_inner) {
      loops.shape[inner] *= first.shape[*dim];
    } else {
      loops.shape[loops.ndim++] = first.shape[*dim];
    }
  }
  loops.ndim = std::max(loops.ndim, 1);
  return loops;
}

}  // namespace ropekit::compat
