// Validates the backward pass of a norm, and sizes its workspace.
#include <algorithm>

#include "core/error.hpp"
#include "core/job_builder.hpp"

namespace ropekit::core {
namespace {

// A row gives a GPU one token to work on, and the CPU one task. The budget fills a large GPU.
GradWorkspace workspace_shape(const ropekit_call& call, const Layout& layout) {
  constexpr int64_t kBudget = int64_t{1} << 21;
  constexpr int64_t kMaxCpuTasks = 64;
  const auto channels = [&](const ropekit_tensor& tensor, const char* name) -> int64_t {
    if (!given(tensor)) return 0;
    check_tensor(tensor, name, kDataTypes, call.q.device);
    const Operand operand = layout.operand(tensor, name);
    return int64_t{operand.heads} * operand.head_size;
  };
  const int64_t of_q = channels(call.q, "q");
  const int64_t of_both = of_q + channels(call.k, "k");
  const bool has_bias =
      call.norm != nullptr && (given(call.norm->q_bias) || given(call.norm->k_bias));
  const int64_t affordable = std::max<int64_t>(kBudget / std::max<int64_t>(of_both, 1), 1);
  const int64_t rows = std::min({affordable, int64_t{layout.tokens().count},
                                 call.q.device.type == ROPEKIT_CPU ? kMaxCpuTasks : kBudget});
  return {.columns = has_bias ? 2 * of_both : of_both,
          .first_column = {0, of_q},
          .bias_columns = of_both,
          .rows = static_cast<uint32_t>(rows)};
}

size_t bytes_of(const GradWorkspace& workspace, int32_t dtype) {
  return static_cast<size_t>(workspace.rows * workspace.columns) *
         (dtype == ROPEKIT_FLOAT64 ? 8 : 4);
}

void add_data_grads(JobBuilder& builder, OperandIndex index, NamedTensor input,
                    NamedTensor out_grad, NamedTensor grad) {
  add_operand(builder, index, out_grad, grad);
  require_alike(grad.tensor, grad.name, out_grad.tensor, out_grad.name);
  builder.accesses.reads(input.tensor, input.name, kDataTypes);
  require_alike(out_grad.tensor, out_grad.name, input.tensor, input.name);
}

ParameterGrad parameter_grad(JobBuilder& builder, OperandIndex index, NamedTensor parameter,
                             NamedTensor grad, int64_t first_column) {
  if (!given(grad.tensor)) return {};
  require(given(parameter.tensor), grad.name, " needs ", parameter.name, ", which was not given");
  builder.accesses.writes(grad.tensor, grad.name, kDataTypes);
  require(same_shape(grad.tensor, parameter.tensor), grad.name, " must have the shape of ",
          parameter.name, ", ", shape_of(parameter.tensor), ", but got ", shape_of(grad.tensor));
  const Operand& operand = builder.problem.operands[index];
  const uint32_t size =
      operand.norm.over == NormOver::unrotated ? operand.visited_unrotated() : operand.head_size;
  const int64_t count = grad.tensor.shape[0] * (grad.tensor.ndim == 2 ? grad.tensor.shape[1] : 1);
  const uint32_t summed_heads = count == size ? operand.heads : 1;
  return {.grad = parameter_view(grad.tensor, size),
          .count = count,
          .first_column = first_column,
          .size = size,
          .head_size = operand.head_size,
          .summed_heads = summed_heads,
          .by_summed_heads = Divider::by(summed_heads)};
}

}  // namespace

NormBackward validate_norm_backward(const AngleSource& source, const ropekit_call& call,
                                    const ropekit_gradients& grads, Job& job) {
  require(call.norm != nullptr, "the backward pass of a norm needs call.norm, which is null");
  require(call.store == nullptr, "the backward pass of a norm cannot be combined with store");
  JobBuilder builder(job, layout_of(call, source.geometry), call.q, call.stream, call.parallel_for);
  require(given(call.k) ||
              !(given(grads.k_out_grad) || given(grads.k_grad) || given(grads.k_weight_grad)),
          "gradients of k need k, which was not given");
  NormBackward backward{.workspace = workspace_shape(call, builder.layout)};
  add_data_grads(builder, kQ, {call.q, "q"}, {grads.q_out_grad, "q_out_grad"},
                 {grads.q_grad, "q_grad"});
  backward.inputs[kQ] = builder.layout.view(call.q);
  if (given(call.k)) {
    add_data_grads(builder, kK, {call.k, "k"}, {grads.k_out_grad, "k_out_grad"},
                   {grads.k_grad, "k_grad"});
    backward.inputs[kK] = builder.layout.view(call.k);
  }
  add_rotation(builder, source, call, true);
  // Rounding has no derivative of its own.
  job.problem.features &= ~(kEager | kRoundBeforeWeight | kRoundBetween);

  const ropekit_norm& norm = *call.norm;
  GradWorkspace& workspace = backward.workspace;
  const int64_t of_k = workspace.first_column[kK];
  const int64_t of_biases = workspace.bias_columns;
  ParameterGrad* next = backward.parameters;
  *next++ = parameter_grad(builder, kQ, {norm.q_weight, "q_weight"},
                           {grads.q_weight_grad, "q_weight_grad"}, 0);
  *next++ = parameter_grad(builder, kK, {norm.k_weight, "k_weight"},
                           {grads.k_weight_grad, "k_weight_grad"}, of_k);
  *next++ = parameter_grad(builder, kQ, {norm.q_bias, "q_bias"}, {grads.q_bias_grad, "q_bias_grad"},
                           of_biases);
  *next = parameter_grad(builder, kK, {norm.k_bias, "k_bias"}, {grads.k_bias_grad, "k_bias_grad"},
                         of_biases + of_k);

  workspace.data = grads.workspace;
  ropekit_tensor view;
  add_workspace(builder, view, grads.workspace, grads.workspace_bytes,
                bytes_of(workspace, call.q.dtype));
  builder.accesses.refuse_overlaps();
  return backward;
}

size_t norm_backward_workspace_bytes(const ropekit_call& call) {
  return bytes_of(workspace_shape(call, layout_of(call, nullptr)), call.q.dtype);
}

}  // namespace ropekit::core
