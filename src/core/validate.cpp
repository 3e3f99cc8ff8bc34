// Validates the forward calls, from the steps of job_builder.hpp.
#include "core/error.hpp"
#include "core/job_builder.hpp"
#include "core/slot_set.hpp"

namespace ropekit::core {

Layout layout_of(const ropekit_call& call, const Geometry* geometry) {
  check_tensor(call.q, "q", kDataTypes, call.q.device);
  return Layout::of_data(call.layout, call.q, geometry != nullptr ? geometry->head_dim : 0);
}

void add_rotation(JobBuilder& builder, const AngleSource& source, const ropekit_call& call,
                  bool adjoint) {
  constexpr uint32_t kFlags =
      ROPEKIT_ADJOINT | ROPEKIT_TOKENS_END_AT_CU_SEQLENS | ROPEKIT_VALIDATE_ONLY;
  require((call.flags & ~kFlags) == 0, "flags must be ropekit_call_flags, but got ", call.flags);
  const bool has_stages = call.norm != nullptr || call.store != nullptr;
  require((call.flags & ROPEKIT_ADJOINT) == 0 || !has_stages, "adjoint cannot be combined with ",
          call.norm != nullptr ? "norm" : "store");
  require((call.flags & ROPEKIT_TOKENS_END_AT_CU_SEQLENS) == 0 || !has_stages,
          "ROPEKIT_TOKENS_END_AT_CU_SEQLENS cannot be combined with norm or store");
  const ropekit_window window = window_of(builder, source);
  add_window(builder, window, adjoint);
  if (call.norm != nullptr) add_norm(builder, *call.norm);
  if (call.store != nullptr) add_store(builder, *call.store);
  if (source.tables != nullptr) {
    const bool rotates = window.rotary_dim > 0;
    add_positions(builder, call, rotates && given(source.tables->second_cos) ? 2 : 0, kIndexTypes);
    if (rotates) add_tables(builder, *source.tables, window, adjoint);
  } else {
    add_positions(builder, call, source.geometry->axis_count, kRopePositionTypes);
    add_frequencies(builder, source, adjoint);
  }
  check_implied_positions(builder);
}

void validate_rotation(const AngleSource& source, const ropekit_call& call, Job& job) {
  JobBuilder builder(job, layout_of(call, source.geometry), call.q, call.stream, call.parallel_for);
  require(given(call.k_out) == (given(call.k) && given(call.q_out)),
          "out must hold one tensor for each of q and k, or none");
  add_operand(builder, kQ, {call.q, "q"}, {given(call.q_out) ? call.q_out : call.q, "q's out"});
  if (given(call.k)) {
    add_operand(builder, kK, {call.k, "k"}, {given(call.k_out) ? call.k_out : call.k, "k's out"});
  }
  add_result_scales(builder, call);
  add_rotation(builder, source, call, (call.flags & ROPEKIT_ADJOINT) != 0);

  // Memory past the true count may well belong to another tensor.
  if (job.problem.uses(kTokensEndEarly)) {
    Accesses& accesses = builder.accesses;
    for (const auto* tensor : {&call.q, &call.k, &call.q_out, &call.k_out}) {
      accesses.shorten_to_first_index(*tensor, call.layout == ROPEKIT_HTD ? 1 : 0);
    }
    if (given(call.positions))
      accesses.shorten_to_first_index(call.positions, call.positions.ndim - 1);
    accesses.shorten_to_first_index(call.offsets);
  }
  builder.accesses.refuse_overlaps();
}

void validate_shift(const AngleSource& source, const ropekit_shift& shift, Job& job) {
  const ropekit_tensor& cache = shift.k_cache;
  check_tensor(cache, "k_cache", kStorageTypes, cache.device);
  check_tensor(shift.slots, "slots", kIndexTypes, cache.device);
  JobBuilder builder(job, Layout::of_indices(shift.slots, "slots", 0), cache, shift.stream,
                     shift.parallel_for);
  builder.accesses.writes(cache, "k_cache", kStorageTypes);
  builder.set(kShift);
  builder.set(kWideResults, element_bytes(cache.dtype) > 2);

  const View rows = paged_view(cache, "k_cache");
  Operand& operand = job.problem.operands[kQ];
  operand = Layout::of_data(ROPEKIT_BSHD, cache).operand(cache, "k_cache");
  operand.in = operand.outputs[kResult].rows = rows;
  operand.in_place = true;
  add_slots(builder, shift.slots, cache);

  ropekit_window window = source.geometry->window;
  require(window.rotary_offset < 0 || operand.head_size == source.geometry->head_dim,
          "the head size of k_cache must be the rope's head_dim, ", source.geometry->head_dim,
          ", but got ", operand.head_size);
  check_window_fits(window, operand.head_size, "the head size of k_cache");
  // Cached keys are in the order that the rope writes.
  if (window.pairing == ROPEKIT_INTERLEAVED_TO_HALF) window.pairing = ROPEKIT_HALF;
  add_window(builder, window, false);

  // A token's position is its delta, on every axis.
  require(shift.delta >= -kMaxOffset && shift.delta <= kMaxOffset,
          "delta must lie within +-2^61, but got ", shift.delta);
  job.problem.positions.offset = shift.delta;
  if (given(shift.deltas)) {
    builder.accesses.reads(shift.deltas, "delta", kIndexTypes);
    job.problem.positions.given =
        builder.layout.per_token(shift.deltas, "delta", Layout::Broadcast::none);
    builder.set(kPositions);
  }
  add_frequencies(builder, source, false);
  job.problem.amplitude = {1, 1};  // the keys already carry it

  ropekit_tensor workspace;
  if (shift.workspace != nullptr) {
    add_workspace(builder, workspace, shift.workspace, shift.workspace_bytes,
                  shift_workspace_bytes(shift));
  }
  builder.accesses.refuse_overlaps();
}

size_t shift_workspace_bytes(const ropekit_shift& shift) {
  check_tensor(shift.slots, "slots", kIndexTypes, shift.slots.device);
  if (shift.slots.device.type == ROPEKIT_CPU) return 0;
  const uint32_t count = Layout::of_indices(shift.slots, "slots", 0).tokens().count;
  return SlotSet::bytes_for(count);
}

TableOutput validate_table_output(const AngleSource& source, const ropekit_tensor& positions,
                                  const ropekit_tensor& cos, const ropekit_tensor& sin, Job& job) {
  const Geometry& geometry = *source.geometry;
  check_tensor(positions, "positions", kRopePositionTypes, positions.device);
  const Layout layout = Layout::of_indices(positions, "positions", geometry.axis_count > 0 ? 1 : 0);
  JobBuilder builder(job, layout, positions, job.stream, {});
  job.problem.dtype = ROPEKIT_FLOAT64;
  add_window(builder, geometry.window, false);
  const ropekit_call call{.positions = positions};
  add_positions(builder, call, geometry.axis_count, kRopePositionTypes);
  add_frequencies(builder, source, false);

  const auto output = [&](const ropekit_tensor& table, const char* name) {
    builder.accesses.writes(table, name, kDataTypes);
    const View view = layout.per_token(table, name, Layout::Broadcast::none, 0, 1);
    require(table.shape[table.ndim - 1] == job.problem.window.pairs, name, " must be ",
            job.problem.window.pairs, " wide, but has shape ", shape_of(table));
    return view;
  };
  const TableOutput result{output(cos, "cos"), output(sin, "sin")};
  require_alike(sin, "sin", cos, "cos");
  builder.accesses.refuse_overlaps();
  return result;
}

}  // namespace ropekit::core
