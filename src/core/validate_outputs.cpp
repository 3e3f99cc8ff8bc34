// Validates the operands and all that is written: results, caches, their scales, and workspaces.
#include "core/error.hpp"
#include "core/job_builder.hpp"

namespace ropekit::core {
namespace {

// One number, or else `tensor` with one value or one for each head.
void add_scale(JobBuilder& builder, Operand& operand, OutputIndex index, double scale,
               const ropekit_tensor& tensor, const char* name) {
  Output& output = operand.outputs[index];
  // The kernels divide in float32.
  require(device::Scale<double>::is_valid(scale), name,
          " must be finite and not zero in float32, but got ", scale);
  output.scale = scale;
  if (given(tensor)) {
    require(scale == 1, name, " must be a number or a tensor, but got both");
    builder.accesses.reads(tensor, name, kDataTypes);
    output.scales = {static_cast<char*>(tensor.data), tensor.dtype};
    // Checkpoints keep per-head scales as [heads], [heads, 1] or [heads, 1, 1].
    bool has_heads = false;
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      if (tensor.shape[dim] == 1) continue;
      require(tensor.shape[dim] == operand.heads && !has_heads, name,
              " must have one value, or one for each of the ", operand.heads,
              " heads, but has shape ", shape_of(tensor));
      output.scales.head = byte_stride_of(tensor, dim);
      has_heads = true;
    }
    builder.set(kScaleTensors);
  }
  if (given(tensor) || scale != 1 || output.rows.dtype != builder.problem.dtype) {
    builder.set(index == kResult ? kConvertsResult : kConvertsCache);
    operand.visits_whole_head = true;
  }
  builder.set(kWideResults, element_bytes(output.rows.dtype) > 2);
}

void add_cache(JobBuilder& builder, OperandIndex index, NamedTensor cache, double scale,
               NamedTensor scales) {
  builder.accesses.writes(cache.tensor, cache.name, kStorageTypes);
  Operand& operand = builder.problem.operands[index];
  operand.outputs[kCache].rows = paged_view(cache.tensor, cache.name);
  require(cache.tensor.shape[2] == operand.heads && cache.tensor.shape[3] == operand.head_size,
          cache.name, " must have shape [pages, page_size, ", operand.heads, ", ",
          operand.head_size, "], but has ", shape_of(cache.tensor));
  operand.visits_whole_head = true;
  add_scale(builder, operand, kCache, given(scales.tensor) && scale == 0 ? 1 : scale, scales.tensor,
            scales.name);
}

void require_type_of_q(const Problem& problem, NamedTensor data) {
  require_type(data.tensor.dtype == problem.dtype, data.name, " must have the type of q, ",
               dtype_name(problem.dtype), ", but got ", dtype_name(data.tensor.dtype));
}

void add_values(JobBuilder& builder, const ropekit_store& store) {
  builder.accesses.reads(store.v, "v", kDataTypes);
  require_type_of_q(builder.problem, {store.v, "v"});
  const int64_t head_size = store.v_cache.ndim == 4 ? store.v_cache.shape[3] : 0;
  builder.problem.operands[kV] = builder.layout.with_head_size(head_size).operand(store.v, "v");
}

}  // namespace

void add_operand(JobBuilder& builder, OperandIndex index, NamedTensor in, NamedTensor out) {
  const bool in_place = builder.accesses.transforms(in.tensor, in.name, out.tensor, out.name);
  require_type_of_q(builder.problem, in);
  Operand& operand = builder.problem.operands[index];
  operand = builder.layout.operand(in.tensor, in.name);
  operand.outputs[kResult].rows = builder.layout.view(out.tensor);
  operand.in_place = in_place;
  operand.visits_whole_head = !in_place;
  builder.has_k |= index == kK;
  builder.set(kWideResults, element_bytes(in.tensor.dtype) > 2);
}

void add_result_scales(JobBuilder& builder, const ropekit_call& call) {
  const auto add = [&](OperandIndex index, const ropekit_tensor& out, double scale,
                       NamedTensor scales) {
    require(given(out) || (scale == 0 && !given(scales.tensor)), scales.name,
            " needs out, which was not given");
    if (index == kK && !builder.has_k) return;
    add_scale(builder, builder.problem.operands[index], kResult, scale == 0 ? 1 : scale,
              scales.tensor, scales.name);
  };
  add(kQ, call.q_out, call.q_out_scale, {call.q_out_scales, "q's out_scale"});
  add(kK, call.k_out, call.k_out_scale, {call.k_out_scales, "k's out_scale"});
}

View paged_view(const ropekit_tensor& cache, const char* name) {
  require(cache.ndim == 4, name, " must have shape [pages, page_size, heads, head_size], but has ",
          shape_of(cache));
  const int64_t pages = cache.shape[0];
  const int64_t page_size = cache.shape[1];
  require(pages <= kMaxTokens && page_size <= kMaxTokens && pages * page_size <= kMaxTokens, name,
          " must have at most ", kMaxTokens, " slots, but has shape ", shape_of(cache));
  return view_of(cache, 0, 1, 2);
}

void add_slots(JobBuilder& builder, const ropekit_tensor& slots, const ropekit_tensor& cache) {
  builder.accesses.reads(slots, "slots", kIndexTypes);
  builder.problem.slots = {builder.layout.per_token(slots, "slots", Layout::Broadcast::none),
                           Divider::by(cache.shape[1]),
                           static_cast<uint32_t>(cache.shape[0] * cache.shape[1])};
}

void add_store(JobBuilder& builder, const ropekit_store& store) {
  require(builder.has_k, "store needs k, which was not given");
  require(given(store.v) == given(store.v_cache), "v and v_cache must be given together, but only ",
          given(store.v) ? "v" : "v_cache", " was");
  require(given(store.v) || !given(store.v_scales), "v_scale needs v, which was not given");
  if (given(store.v)) add_values(builder, store);
  add_caches(builder, store);
}

void add_caches(JobBuilder& builder, const ropekit_store& store) {
  add_cache(builder, kK, {store.k_cache, "k_cache"}, store.k_scale, {store.k_scales, "k_scale"});
  if (given(store.v_cache)) {
    add_cache(builder, kV, {store.v_cache, "v_cache"}, store.v_scale, {store.v_scales, "v_scale"});
    require(store.v_cache.shape[0] == store.k_cache.shape[0] &&
                store.v_cache.shape[1] == store.k_cache.shape[1],
            "v_cache must have the pages of k_cache, ", shape_of(store.k_cache), ", but has shape ",
            shape_of(store.v_cache));
  }
  add_slots(builder, store.slots, store.k_cache);
  builder.set(kStore);
}

// `view` is set to the workspace as a tensor, so that it is tested for overlaps.
void add_workspace(JobBuilder& builder, ropekit_tensor& view, void* data, size_t bytes,
                   size_t needed) {
  require(bytes >= needed, "workspace must hold ", needed, " bytes, but holds ", bytes);
  require(reinterpret_cast<uintptr_t>(data) % 16 == 0,
          "workspace must be aligned to 16 bytes, but is at ", data);
  view = {.data = data,
          .dtype = ROPEKIT_FLOAT32,
          .ndim = 1,
          .device = builder.job.device,
          .shape = {static_cast<int64_t>(needed / sizeof(float))},
          .strides = {1}};
  builder.accesses.writes(view, "workspace", kDataTypes);
}

}  // namespace ropekit::core
