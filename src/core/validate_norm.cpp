// Validates the norm.
#include <cmath>

#include "core/error.hpp"
#include "core/job_builder.hpp"

namespace ropekit::core {
namespace {

NormOver over_of(const ropekit_norm& settings, bool weight_per_head, uint32_t heads) {
  if (settings.over == ROPEKIT_OVER_UNROTATED) return NormOver::unrotated;
  const bool across =
      settings.over == ROPEKIT_OVER_DEFAULT ? weight_per_head : settings.over == ROPEKIT_OVER_HEADS;
  return across && heads > 1 ? NormOver::heads : NormOver::head;
}

// Returns whether each head has values of its own.
bool check_parameter(JobBuilder& builder, NamedTensor parameter, int64_t heads, int64_t size,
                     const ropekit_norm& settings) {
  const auto& [tensor, name] = parameter;
  builder.accesses.reads(tensor, name, kDataTypes);
  const bool shared = tensor.ndim == 1 && tensor.shape[0] == size;
  const bool flat = tensor.ndim == 1 && tensor.shape[0] == heads * size;
  const bool shaped = tensor.ndim == 2 && tensor.shape[0] == heads && tensor.shape[1] == size;
  require(shared || flat || shaped, name, " must have shape [", size, "], [", heads * size,
          "] or [", heads, ", ", size, "]",
          settings.over == ROPEKIT_OVER_UNROTATED ? " for the unrotated channels" : "",
          ", but has ", shape_of(tensor));
  require(!shaped || settings.over != ROPEKIT_OVER_DEFAULT, name, " has shape ", shape_of(tensor),
          ", so over must be named: \"head\" normalises each head, as Cohere does, and \"heads\" ",
          "all of a token's heads together, as OLMo 2 does");
  return !shared && heads > 1;
}

void add_operand_norm(JobBuilder& builder, OperandIndex index, NamedTensor weight, NamedTensor bias,
                      bool without_weight, const ropekit_norm& settings) {
  require(!without_weight || !given(weight.tensor), weight.name,
          " must not be given beside the flag for a norm without it");
  if (!without_weight && !given(weight.tensor)) {
    require(!given(bias.tensor), bias.name, " needs ", weight.name, ", which was not given");
    return;
  }
  Operand& operand = builder.problem.operands[index];
  operand.visits_whole_head = true;
  const bool unrotated = settings.over == ROPEKIT_OVER_UNROTATED;
  const int64_t size = unrotated ? operand.visited_unrotated() : operand.head_size;
  require(!unrotated || size > 0, "over \"unrotated\" needs channels outside the window, but ",
          index == kQ ? "q" : "k", " has none: its head size is ", operand.head_size);

  Norm& norm = operand.norm;
  bool per_head = false;
  if (given(weight.tensor)) {
    per_head = check_parameter(builder, weight, operand.heads, size, settings);
    norm.weight = parameter_view(weight.tensor, size);
  }
  if (given(bias.tensor)) {
    require(without_weight || same_shape(bias.tensor, weight.tensor), bias.name,
            " must have the shape of ", weight.name, ", ", shape_of(weight.tensor), ", but got ",
            shape_of(bias.tensor));
    per_head = check_parameter(builder, bias, operand.heads, size, settings);
    norm.bias = parameter_view(bias.tensor, size);
  }
  require(!per_head || !without_weight || settings.over != ROPEKIT_OVER_DEFAULT, bias.name,
          " has values for each head and there is no weight, so over must be named");
  norm.over = over_of(settings, per_head, operand.heads);
  norm.inverse_size =
      1 / static_cast<double>(norm.over == NormOver::heads ? operand.heads * size : size);
  norm.eps = settings.eps;
  // Adding -0 changes no bit, so a kernel may leave the sum out.
  norm.weight_offset = settings.weight_offset == 0 ? -0.0 : settings.weight_offset;
  builder.set(kWeightPerHead, per_head);
  builder.set(kNoWeight, without_weight);
  builder.set(kBias, given(bias.tensor));
}

}  // namespace

SharedValues parameter_view(const ropekit_tensor& tensor, int64_t size) {
  const int64_t channel = channel_stride_of(tensor);
  const int64_t head = tensor.ndim == 2          ? byte_stride_of(tensor, 0)
                       : tensor.shape[0] == size ? 0
                                                 : size * channel;
  return {static_cast<char*>(tensor.data), tensor.dtype, head, channel};
}

void add_norm(JobBuilder& builder, const ropekit_norm& norm) {
  constexpr uint64_t kFlags = ROPEKIT_NORM_AFTER | ROPEKIT_NORM_Q_WITHOUT_WEIGHT |
                              ROPEKIT_NORM_K_WITHOUT_WEIGHT | ROPEKIT_NORM_ROUND_BEFORE_WEIGHT |
                              ROPEKIT_NORM_ROUND_BETWEEN;
  require((norm.flags & ~kFlags) == 0, "norm.flags must be ropekit_norm_flags, but got ",
          norm.flags);
  const auto has = [&](uint64_t flag) { return (norm.flags & flag) != 0; };
  const bool normalises_k = given(norm.k_weight) || has(ROPEKIT_NORM_K_WITHOUT_WEIGHT);
  require(normalises_k == builder.has_k, "k_weight must be given exactly when k is, but only ",
          builder.has_k ? "k" : "k_weight", " was");
  require(normalises_k || given(norm.q_weight) || has(ROPEKIT_NORM_Q_WITHOUT_WEIGHT),
          "q_weight must be given, since there is no k to normalise");
  require(std::isfinite(norm.eps) && norm.eps >= 0, "eps must be finite and not negative, but got ",
          norm.eps);
  require(std::isfinite(norm.weight_offset), "weight_offset must be finite, but got ",
          norm.weight_offset);
  require(norm.over >= ROPEKIT_OVER_DEFAULT && norm.over <= ROPEKIT_OVER_UNROTATED,
          "over must be a ropekit_norm_over, but got ", norm.over);
  require(norm.kind == ROPEKIT_RMS_NORM || norm.kind == ROPEKIT_LAYER_NORM,
          "kind must be a ropekit_norm_kind, but got ", norm.kind);

  add_operand_norm(builder, kQ, {norm.q_weight, "q_weight"}, {norm.q_bias, "q_bias"},
                   has(ROPEKIT_NORM_Q_WITHOUT_WEIGHT), norm);
  add_operand_norm(builder, kK, {norm.k_weight, "k_weight"}, {norm.k_bias, "k_bias"},
                   has(ROPEKIT_NORM_K_WITHOUT_WEIGHT), norm);
  builder.set(kNorm);
  builder.set(kPartialNorm, builder.problem.operands[kQ].norm.over == NormOver::nothing ||
                                norm.over == ROPEKIT_OVER_UNROTATED);
  builder.set(kLayerNorm, norm.kind == ROPEKIT_LAYER_NORM);
  builder.set(kNormAfter, has(ROPEKIT_NORM_AFTER));
  builder.set(kRoundBeforeWeight, has(ROPEKIT_NORM_ROUND_BEFORE_WEIGHT));
  builder.set(kRoundBetween, has(ROPEKIT_NORM_ROUND_BETWEEN));
}

}  // namespace ropekit::core
