// Validates the norm and the cache write.
#include <cmath>
#include <limits>

#include "core/draft.hpp"
#include "core/error.hpp"

namespace ropekit::core {
namespace {

void add_weight(Draft& draft, OperandIndex index, const ropekit_tensor& weight, const char* name,
                const ropekit_norm& settings) {
  draft.accesses.reads(weight, name, kDataTypes);
  Operand& operand = draft.job.problem.operands[index];
  const int64_t size = operand.head_size;
  const int64_t heads = operand.heads;
  const bool shared = weight.ndim == 1 && weight.shape[0] == size;
  const bool flat = weight.ndim == 1 && weight.shape[0] == heads * size;
  const bool shaped = weight.ndim == 2 && weight.shape[0] == heads && weight.shape[1] == size;
  require(shared || flat || shaped, name, " must have shape [", size, "], [", heads * size,
          "] or [", heads, ", ", size, "], but has ", shape_of(weight));
  require(!shaped || settings.over != ROPEKIT_OVER_DEFAULT, name, " has shape ", shape_of(weight),
          ", so over must be named: \"head\" normalises each head, as Cohere does, and \"heads\" ",
          "all of a token's heads together, as OLMo 2 does");

  const int64_t channel = stride_of(weight, weight.ndim - 1);
  const bool per_head = !shared && heads > 1;
  const bool across =
      heads > 1 &&
      (settings.over == ROPEKIT_OVER_DEFAULT ? per_head : settings.over == ROPEKIT_OVER_HEADS);
  draft.job.stages.norms[index] = {
      .weight = weight.data,
      .head = !per_head ? 0
              : shaped  ? weight.strides[0]
                        : size * channel,
      .channel = channel,
      .dtype = weight.dtype,
      .across_heads = across,
      .weight_per_head = per_head,
      .weight_offset = settings.weight_offset,
      .eps = settings.eps,
      .inverse_count = 1 / static_cast<double>(across ? heads * size : size)};
  operand.visits_whole_head = true;
}

void add_cache(Draft& draft, OperandIndex index, const ropekit_tensor& cache, const char* name,
               double scale, const char* scale_name) {
  draft.accesses.writes(cache, name, kCacheTypes);
  Operand& operand = draft.job.problem.operands[index];
  const Heads rows = paged_heads(cache, name);
  require(cache.shape[2] == operand.heads && cache.shape[3] == operand.head_size, name,
          " must have shape [pages, page_size, ", operand.heads, ", ", operand.head_size,
          "], but has ", shape_of(cache));
  // The kernels divide in float32.
  require(std::abs(scale) >= std::numeric_limits<float>::min() &&
              std::abs(scale) <= std::numeric_limits<float>::max(),
          scale_name, " must be finite and not zero in float32, but got ", scale);
  draft.job.stages.caches[index] = {rows, cache.dtype, scale};
  operand.visits_whole_head = true;
}

void add_values(Draft& draft, const ropekit_store& store) {
  Problem& problem = draft.job.problem;
  draft.accesses.reads(store.v, "v", kDataTypes);
  require_type(store.v.dtype == problem.dtype, "v must have the type of q, ",
               dtype_name(problem.dtype), ", but got ", dtype_name(store.v.dtype));
  check_tensor(store.v_cache, "v_cache", kCacheTypes, store.v.device);
  paged_heads(store.v_cache, "v_cache");
  problem.operands[kV] = draft.layout.with_head_size(store.v_cache.shape[3]).operand(store.v, "v");
  add_cache(draft, kV, store.v_cache, "v_cache", store.v_scale, "v_scale");
  require(store.v_cache.shape[0] == store.k_cache.shape[0] &&
              store.v_cache.shape[1] == store.k_cache.shape[1],
          "v_cache must have the pages of k_cache, ", shape_of(store.k_cache), ", but has shape ",
          shape_of(store.v_cache));
}

}  // namespace

Heads paged_heads(const ropekit_tensor& cache, const char* name) {
  require(cache.ndim == 4, name, " must have shape [pages, page_size, heads, head_size], but has ",
          shape_of(cache));
  const int64_t pages = cache.shape[0];
  const int64_t page_size = cache.shape[1];
  require(pages <= kMaxTokens && page_size <= kMaxTokens && pages * page_size <= kMaxTokens, name,
          " must have at most ", kMaxTokens, " slots, but has shape ", shape_of(cache));
  return {cache.data,
          {stride_of(cache, 0), stride_of(cache, 1)},
          stride_of(cache, 2),
          stride_of(cache, 3)};
}

void add_slots(Draft& draft, const ropekit_tensor& slots, const ropekit_tensor& cache) {
  draft.accesses.reads(slots, "slots", kIndexTypes);
  Stages& stages = draft.job.stages;
  stages.slots = {slots.data, draft.layout.per_token(slots, "slots", Layout::Broadcast::none),
                  slots.dtype};
  stages.page_size = Divider::by(cache.shape[1]);
  stages.slot_count = cache.shape[0] * cache.shape[1];
  draft.job.problem.fused = true;
}

void add_norm(Draft& draft, const ropekit_norm& norm, bool has_k) {
  require(given(norm.k_weight) == has_k, "k_weight must be given exactly when k is, but only ",
          has_k ? "k" : "k_weight", " was");
  require(std::isfinite(norm.eps) && norm.eps >= 0, "eps must be finite and not negative, but got ",
          norm.eps);
  require(std::isfinite(norm.weight_offset), "weight_offset must be finite, but got ",
          norm.weight_offset);
  require(norm.over >= ROPEKIT_OVER_DEFAULT && norm.over <= ROPEKIT_OVER_HEADS,
          "over must be a ropekit_norm_over, but got ", norm.over);
  add_weight(draft, kQ, norm.q_weight, "q_weight", norm);
  if (has_k) add_weight(draft, kK, norm.k_weight, "k_weight", norm);
  draft.job.problem.fused = true;
}

void add_store(Draft& draft, const ropekit_store& store) {
  require(given(store.v) == given(store.v_cache), "v and v_cache must be given together, but only ",
          given(store.v) ? "v" : "v_cache", " was");
  add_cache(draft, kK, store.k_cache, "k_cache", store.k_scale, "k_scale");
  if (given(store.v)) add_values(draft, store);
  add_slots(draft, store.slots, store.k_cache);
}

}  // namespace ropekit::core
