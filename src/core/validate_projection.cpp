// Validates a projection.
#include <algorithm>

#include "core/error.hpp"
#include "core/job_builder.hpp"

namespace ropekit::core {
namespace {

// The token dimensions of x, and then those given.
ropekit_tensor with_heads(ropekit_tensor x, int64_t heads, int64_t head_size) {
  x.strides[x.ndim] = x.strides[x.ndim - 1];
  x.shape[x.ndim - 1] = heads;
  x.shape[x.ndim++] = head_size;
  return x;
}

void add_result(JobBuilder& builder, OperandIndex index, NamedTensor out, const ropekit_tensor& x) {
  builder.accesses.writes(out.tensor, out.name, kStorageTypes);
  Operand& operand = builder.problem.operands[index];
  const ropekit_tensor wanted = with_heads(x, operand.heads, operand.head_size);
  require(same_shape(out.tensor, wanted), out.name, " must have shape ", shape_of(wanted),
          ", but has ", shape_of(out.tensor));
  operand.outputs[kResult].rows = builder.layout.view(out.tensor);
}

void add_results(JobBuilder& builder, const ropekit_projection& projection,
                 const ropekit_call& call) {
  const bool stores = call.store != nullptr;
  require(!stores || !(given(call.k_out) || given(projection.v_out)),
          "with a store, k and v go only to the caches, so k_out and v_out must not be given");
  const NamedTensor results[] = {
      {call.q_out, "q_out"}, {call.k_out, "k_out"}, {projection.v_out, "v_out"}};
  for (uint32_t index = 0; index < (stores ? kK : kOperandCount); ++index) {
    // So that a caller can ask before it allocates them.
    if (!given(results[index].tensor) && (call.flags & ROPEKIT_VALIDATE_ONLY) != 0) continue;
    add_result(builder, static_cast<OperandIndex>(index), results[index], projection.x);
  }
  add_result_scales(builder, call);
  if (!stores) return;
  require(!given(call.store->v),
          "the store of a projection must have no v, since the projection makes it");
  require(given(call.store->v_cache), "the store of a projection must have a v_cache");
  add_caches(builder, *call.store);
}

}  // namespace

Projection validate_projection(const AngleSource& source, const ropekit_projection& projection,
                               const ropekit_call& call, Job& job) {
  const auto& [size, x, weight, bias, q_heads, k_heads, v_out] = projection;
  require(!given(call.q) && !given(call.k) && call.layout == ROPEKIT_NO_LAYOUT,
          "a projection makes q and k, so the call must have no q, k or layout");
  require((call.flags & ~uint32_t{ROPEKIT_VALIDATE_ONLY}) == 0,
          "a projection takes no flag but ROPEKIT_VALIDATE_ONLY, but got ", call.flags);
  check_tensor(x, "x", kDataTypes, x.device);
  require(x.ndim == 2 || x.ndim == 3,
          "x must have shape [tokens, hidden] or [batch, sequence, hidden], but has ", shape_of(x));
  require(std::min(q_heads, k_heads) > 0 && std::max(q_heads, k_heads) <= kMaxHeads,
          "heads must be two counts from 1 to ", kMaxHeads, ", but got ", q_heads, " and ",
          k_heads);
  const int64_t hidden = x.shape[x.ndim - 1];
  const int64_t head_size = source.geometry->head_dim;
  const int64_t channels = (q_heads + 2 * k_heads) * head_size;

  const ropekit_tensor as_one_head = with_heads(x, 1, hidden);
  JobBuilder builder(job, Layout::of_data(x.ndim == 2 ? ROPEKIT_THD : ROPEKIT_BSHD, as_one_head), x,
                     call.stream, {});
  builder.accesses.reads(x, "x", kDataTypes);
  const auto add_parameter = [&](NamedTensor parameter, std::initializer_list<int64_t> shape) {
    const auto& [tensor, name] = parameter;
    builder.accesses.reads(tensor, name, kDataTypes);
    require_type(tensor.dtype == job.problem.dtype, name, " must have the type of x, ",
                 dtype_name(job.problem.dtype), ", but got ", dtype_name(tensor.dtype));
    require(std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.ndim), name,
            " must have shape ", Sizes{shape.begin(), static_cast<int32_t>(shape.size())},
            ", with (q_heads + 2 * k_heads) * head_dim rows, but has ", shape_of(tensor));
  };
  add_parameter({weight, "weight"}, {channels, hidden});
  if (given(bias)) add_parameter({bias, "bias"}, {channels});

  builder.has_k = true;
  for (uint32_t index = 0; index < kOperandCount; ++index) {
    job.problem.operands[index] = {{.heads = static_cast<uint32_t>(index == kQ ? q_heads : k_heads),
                                    .head_size = static_cast<uint32_t>(head_size)},
                                   {},
                                   {{.scale = 1}, {.scale = 1}}};
  }
  add_results(builder, projection, call);
  ropekit_call without_store = call;
  without_store.store = nullptr;
  add_rotation(builder, source, without_store, false);
  builder.accesses.refuse_overlaps();
  View tokens = builder.layout.view(as_one_head);
  if (job.problem.tokens.inner.divisor == 1) tokens.inner = tokens.outer;
  return {tokens, view_of(weight, 0),
          given(bias) ? parameter_view(bias, head_size) : SharedValues{}, hidden};
}

}  // namespace ropekit::core
