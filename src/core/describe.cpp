#include "core/describe.hpp"

#include <algorithm>

#include "core/draft.hpp"
#include "core/error.hpp"
#include "core/slot_set.hpp"

namespace ropekit::core {
namespace {

// A tensor that is read, and the one that its result is written to.
struct Flow {
  const ropekit_tensor& in;
  const char* in_name;
  const ropekit_tensor& out;
  const char* out_name;
};

Layout layout_of(const ropekit_call& call, const Geometry* geometry) {
  check_tensor(call.q, "q", kDataTypes, call.q.device);
  return Layout::of_data(call.layout, call.q, geometry != nullptr ? geometry->head_dim : 0);
}

void start(Draft& draft, const ropekit_tensor& data, void* stream, ropekit_parallel_for pool) {
  Job& job = draft.job;
  job.device = data.device;
  job.stream = stream;
  job.parallel_for = pool;
  job.problem.dtype = data.dtype;
  job.problem.tokens = draft.layout.tokens();
}

void add_operand(Draft& draft, OperandIndex index, const Flow& flow) {
  Problem& problem = draft.job.problem;
  const bool in_place =
      draft.accesses.transforms(flow.in, flow.in_name, flow.out, flow.out_name, kDataTypes);
  require_type(flow.in.dtype == problem.dtype, flow.in_name, " must have the type of q, ",
               dtype_name(problem.dtype), ", but got ", dtype_name(flow.in.dtype));
  Operand& operand = problem.operands[index];
  operand = draft.layout.operand(flow.in, flow.in_name);
  operand.out = draft.layout.heads(flow.out);
  operand.in_place = in_place;
  operand.visits_whole_head = !in_place;
}

// All that a forward call and a backward one share, once their operands are known.
void add_rotation(Draft& draft, const Angles& angles, const ropekit_call& call, bool adjoint) {
  constexpr uint32_t kFlags =
      ROPEKIT_ADJOINT | ROPEKIT_TOKENS_END_AT_CU_SEQLENS | ROPEKIT_VALIDATE_ONLY;
  require((call.flags & ~kFlags) == 0, "flags must be ropekit_call_flags, but got ", call.flags);
  require((call.flags & ROPEKIT_ADJOINT) == 0 || (call.norm == nullptr && call.store == nullptr),
          "adjoint cannot be combined with ", call.norm != nullptr ? "norm" : "store");
  require((call.flags & ROPEKIT_TOKENS_END_AT_CU_SEQLENS) == 0 ||
              (call.norm == nullptr && call.store == nullptr),
          "ROPEKIT_TOKENS_END_AT_CU_SEQLENS cannot be combined with norm or store");
  const ropekit_window window = window_of(draft, angles);
  add_window(draft.job.problem, window, adjoint);
  if (call.norm != nullptr) add_norm(draft, *call.norm, given(call.k));
  if (call.store != nullptr) {
    require(given(call.k), "store needs k, which was not given");
    add_store(draft, *call.store);
  }
  if (angles.tables != nullptr) {
    require(angles.tables->rounding != ROPEKIT_ROUND_EAGER || call.norm == nullptr,
            "rounding \"eager\" cannot be combined with norm");
    add_positions(draft, call, given(angles.tables->second_cos) ? 2 : 0, kIndexTypes);
    add_tables(draft, *angles.tables, window);
  } else {
    add_positions(draft, call, angles.geometry->axis_count, kRopePositionTypes);
    add_frequencies(draft, angles);
  }
}

struct WorkspaceShape {
  int64_t rows;
  int64_t columns;
  size_t bytes;
};

// A row gives a GPU one token to work on, and the CPU one task. The budget fills a large GPU.
WorkspaceShape workspace_shape(const ropekit_call& call, const Layout& layout) {
  constexpr int64_t kBudget = int64_t{1} << 21;
  constexpr int64_t kMostCpuTasks = 64;
  int64_t columns = 0;
  for (const auto& [tensor, name] : {std::pair{&call.q, "q"}, std::pair{&call.k, "k"}}) {
    if (!given(*tensor)) continue;
    check_tensor(*tensor, name, kDataTypes, call.q.device);
    const Operand operand = layout.operand(*tensor, name);
    columns += int64_t{operand.heads} * operand.head_size;
  }
  const int64_t affordable = std::max<int64_t>(kBudget / std::max<int64_t>(columns, 1), 1);
  const int64_t rows = std::min({affordable, int64_t{layout.tokens().count},
                                 call.q.device.type == ROPEKIT_CPU ? kMostCpuTasks : kBudget});
  return {rows, columns,
          static_cast<size_t>(rows * columns) * (call.q.dtype == ROPEKIT_FLOAT64 ? 8 : 4)};
}

// As a tensor, so that it is tested for overlaps.
ropekit_tensor workspace_view(void* data, size_t bytes, size_t needed, ropekit_device device) {
  require(bytes >= needed, "workspace must hold ", needed, " bytes, but holds ", bytes);
  require(reinterpret_cast<uintptr_t>(data) % 16 == 0,
          "workspace must be aligned to 16 bytes, but is at ", data);
  return {.data = data,
          .dtype = ROPEKIT_FLOAT32,
          .ndim = 1,
          .device = device,
          .shape = {static_cast<int64_t>(needed / sizeof(float))},
          .strides = {1}};
}

struct GradientNames {
  const char *input, *out_grad, *grad, *weight, *weight_grad;
};

void add_gradient(Draft& draft, NormBackward& backward, OperandIndex index,
                  const GradientNames& names, const ropekit_tensor& input,
                  const ropekit_tensor& out_grad, const ropekit_tensor& weight,
                  const ropekit_tensor& weight_grad) {
  const Operand& operand = draft.job.problem.operands[index];
  draft.accesses.reads(input, names.input, kDataTypes);
  require_alike(out_grad, names.out_grad, input, names.input);
  auto& result = backward.operands[index];
  result.input = draft.layout.heads(input);
  if (!given(weight_grad)) return;
  draft.accesses.writes(weight_grad, names.weight_grad, kDataTypes);
  require(same_shape(weight_grad, weight), names.weight_grad, " must have the shape of ",
          names.weight, ", ", shape_of(weight), ", but got ", shape_of(weight_grad));
  result.weight_grad = weight_grad.data;
  result.grad_count = weight.shape[0] * (weight.ndim == 2 ? weight.shape[1] : 1);
  result.grad_dtype = weight_grad.dtype;
  result.grad_channel = stride_of(weight_grad, weight_grad.ndim - 1);
  result.grad_head =
      weight_grad.ndim == 2 ? stride_of(weight_grad, 0) : operand.head_size * result.grad_channel;
}

}  // namespace

void describe_rotation(const Angles& angles, const ropekit_call& call, Job& job) {
  Accesses accesses(call.q.device);
  Draft draft{job, accesses, layout_of(call, angles.geometry)};
  start(draft, call.q, call.stream, call.parallel_for);
  require(given(call.k_out) == (given(call.k) && given(call.q_out)),
          "out must hold one tensor for each of q and k, or none");
  add_operand(draft, kQ, {call.q, "q", given(call.q_out) ? call.q_out : call.q, "q's out"});
  if (given(call.k)) {
    add_operand(draft, kK, {call.k, "k", given(call.k_out) ? call.k_out : call.k, "k's out"});
  }
  add_rotation(draft, angles, call, (call.flags & ROPEKIT_ADJOINT) != 0);

  // Memory past the true count may well belong to another tensor.
  if (job.problem.positions.tokens_end_early) {
    for (const auto* tensor : {&call.q, &call.k, &call.q_out, &call.k_out}) {
      accesses.shorten_to_first_index(*tensor, call.layout == ROPEKIT_HTD ? 1 : 0);
    }
    if (given(call.positions)) {
      accesses.shorten_to_first_index(call.positions, call.positions.ndim - 1);
    }
    accesses.shorten_to_first_index(call.offsets);
  }
  accesses.refuse_overlaps();
}

void describe_shift(const Angles& angles, const ropekit_shift& shift, Job& job) {
  const ropekit_tensor& cache = shift.k_cache;
  Accesses accesses(cache.device);
  accesses.writes(cache, "k_cache", kDataTypes);
  check_tensor(shift.slots, "slots", kIndexTypes, cache.device);
  require(angles.geometry->axis_count == 0, "shift cannot be used on a rope with axes");
  Draft draft{job, accesses, Layout::of_indices(shift.slots, "slots", 0)};
  start(draft, cache, shift.stream, shift.parallel_for);

  Problem& problem = job.problem;
  const Heads rows = paged_heads(cache, "k_cache");
  Operand& operand = problem.operands[kQ];
  operand = Layout::of_data(ROPEKIT_BSHD, cache).operand(cache, "k_cache");
  operand.in = operand.out = rows;
  operand.in_place = true;
  add_slots(draft, shift.slots, cache);
  job.stages.data_is_paged = true;

  ropekit_window window = angles.geometry->window;
  require(window.rotary_offset < 0 || operand.head_size == angles.geometry->head_dim,
          "the head size of k_cache must be the rope's head_dim, ", angles.geometry->head_dim,
          ", but got ", operand.head_size);
  complete_window(window, operand.head_size, "the head size of k_cache");
  // Cached keys are in the order that the rope writes.
  if (window.pairing == ROPEKIT_INTERLEAVED_TO_HALF) window.pairing = ROPEKIT_HALF;
  add_window(problem, window, false);

  require(shift.delta >= -kMaxOffset && shift.delta <= kMaxOffset,
          "delta must lie within +-2^61, but got ", shift.delta);
  add_positions(draft, ropekit_call{.offset = shift.delta}, 0, kIndexTypes);
  problem.positions.plain = given(shift.deltas);
  problem.positions.ignores_index = !given(shift.deltas);
  if (given(shift.deltas)) {
    accesses.reads(shift.deltas, "delta", kIndexTypes);
    problem.positions.given = {
        shift.deltas.data, draft.layout.per_token(shift.deltas, "delta", Layout::Broadcast::none),
        shift.deltas.dtype};
  }
  add_frequencies(draft, angles);
  problem.amplitude = 1;  // the keys already carry it
  const ropekit_tensor workspace = shift.workspace == nullptr
                                       ? ropekit_tensor{}
                                       : workspace_view(shift.workspace, shift.workspace_bytes,
                                                        shift_workspace_bytes(shift), job.device);
  if (given(workspace)) accesses.writes(workspace, "workspace", kDataTypes);
  accesses.refuse_overlaps();
}

TableOutput describe_table_output(const Angles& angles, const ropekit_tensor& positions,
                                  const ropekit_tensor& cos, const ropekit_tensor& sin, Job& job) {
  const Geometry& geometry = *angles.geometry;
  check_tensor(positions, "positions", kRopePositionTypes, positions.device);
  Accesses accesses(positions.device);
  Draft draft{job, accesses,
              Layout::of_indices(positions, "positions", geometry.axis_count > 0 ? 1 : 0)};
  start(draft, positions, job.stream, {});
  job.problem.dtype = ROPEKIT_FLOAT64;
  add_window(job.problem, geometry.window, false);
  const ropekit_call call{.positions = positions};
  add_positions(draft, call, geometry.axis_count, kRopePositionTypes);
  add_frequencies(draft, angles);

  const auto output = [&](const ropekit_tensor& table, const char* name) {
    accesses.writes(table, name, kDataTypes);
    const TokenStrides strides = draft.layout.per_token(table, name, Layout::Broadcast::none, 0, 1);
    require(table.shape[table.ndim - 1] == job.problem.window.pairs, name, " must be ",
            job.problem.window.pairs, " wide, but has shape ", shape_of(table));
    return Heads{table.data, strides, 0, stride_of(table, table.ndim - 1)};
  };
  const TableOutput result{output(cos, "cos"), output(sin, "sin"), cos.dtype};
  require_alike(sin, "sin", cos, "cos");
  accesses.refuse_overlaps();
  return result;
}

NormBackward describe_norm_backward(const Angles& angles, const ropekit_call& call,
                                    const ropekit_gradients& gradients, Job& job) {
  require(call.norm != nullptr, "the backward pass of a norm needs call.norm, which is null");
  require(call.store == nullptr, "the backward pass of a norm cannot be combined with store");
  Accesses accesses(call.q.device);
  Draft draft{job, accesses, layout_of(call, angles.geometry)};
  start(draft, call.q, call.stream, call.parallel_for);
  const bool has_k = given(call.k);
  require(has_k || !(given(gradients.k_out_grad) || given(gradients.k_grad) ||
                     given(gradients.k_weight_grad)),
          "gradients of k need k, which was not given");
  add_operand(draft, kQ, {gradients.q_out_grad, "q_out_grad", gradients.q_grad, "q_grad"});
  if (has_k) {
    add_operand(draft, kK, {gradients.k_out_grad, "k_out_grad", gradients.k_grad, "k_grad"});
  }
  add_rotation(draft, angles, call, true);

  const WorkspaceShape shape = workspace_shape(call, draft.layout);
  NormBackward backward{.workspace = gradients.workspace,
                        .workspace_columns = shape.columns,
                        .workspace_rows = static_cast<uint32_t>(shape.rows)};
  add_gradient(draft, backward, kQ, {"q", "q_out_grad", "q_grad", "q_weight", "q_weight_grad"},
               call.q, gradients.q_out_grad, call.norm->q_weight, gradients.q_weight_grad);
  if (has_k) {
    add_gradient(draft, backward, kK, {"k", "k_out_grad", "k_grad", "k_weight", "k_weight_grad"},
                 call.k, gradients.k_out_grad, call.norm->k_weight, gradients.k_weight_grad);
  }
  const Operand& q = job.problem.operands[kQ];
  backward.operands[kK].first_column = int64_t{q.heads} * q.head_size;

  const ropekit_tensor workspace =
      workspace_view(gradients.workspace, gradients.workspace_bytes, shape.bytes, job.device);
  accesses.writes(workspace, "workspace", kDataTypes);
  accesses.refuse_overlaps();
  return backward;
}

size_t shift_workspace_bytes(const ropekit_shift& shift) {
  check_tensor(shift.slots, "slots", kIndexTypes, shift.slots.device);
  if (shift.slots.device.type == ROPEKIT_CPU) return 0;
  const uint32_t count = Layout::of_indices(shift.slots, "slots", 0).tokens().count;
  return SlotSet::words_for(count) * sizeof(uint64_t);
}

size_t norm_backward_workspace_bytes(const ropekit_call& call) {
  return workspace_shape(call, layout_of(call, nullptr)).bytes;
}

}  // namespace ropekit::core
