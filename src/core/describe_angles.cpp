// Validates the window, and the tables or frequencies that turn it.
#include <algorithm>

#include "core/draft.hpp"
#include "core/error.hpp"
#include "core/pairs.hpp"

namespace ropekit::core {
namespace {

const ropekit_tensor& first_table(const ropekit_tables& tables) {
  return given(tables.angles) ? tables.angles : tables.cos;
}

const char* first_table_name(const ropekit_tables& tables) {
  return given(tables.angles) ? "angles" : "cos";
}

void admit_table(Draft& draft, const ropekit_tensor& table, const char* name) {
  draft.accesses.reads(table, name, kDataTypes);
  require(table.ndim == 2 || table.ndim == 3, name,
          " must have shape [rows, width] or [batch or 1, rows, width], but has ", shape_of(table));
}

ropekit_window window_of_tables(Draft& draft, const ropekit_tables& tables) {
  require(given(tables.cos) == given(tables.sin) && given(tables.cos) != given(tables.angles),
          "either cos and sin, or angles, must be given, but got", given(tables.cos) ? " cos" : "",
          given(tables.sin) ? " sin" : "", given(tables.angles) ? " angles" : "",
          given(tables.cos) || given(tables.sin) || given(tables.angles) ? "" : " none");
  const ropekit_tensor& table = first_table(tables);
  admit_table(draft, table, first_table_name(tables));
  const int64_t head_size = draft.job.problem.operands[kQ].head_size;
  const int64_t width = table.shape[table.ndim - 1];
  require(tables.window.rotary_dim != 0 || width == head_size,
          "rotary_dim must be given unless the table is as wide as the head, since a per-pair ",
          "table and a partial per-channel one look alike; ", first_table_name(tables), " is ",
          width, " wide and the head size is ", head_size);
  return complete_window(tables.window, head_size, "the head size of q");
}

Table table_view(const ropekit_tensor& table) {
  const int last = table.ndim - 1;
  return {table.data, stride_of(table, last - 2), stride_of(table, last - 1),
          stride_of(table, last)};
}

void add_axis(Draft& draft, int axis, const ropekit_tensor& cos, const char* cos_name,
              const ropekit_tensor& sin, const char* sin_name) {
  Problem& problem = draft.job.problem;
  if (given(sin)) {
    admit_table(draft, sin, sin_name);
    require_alike(sin, sin_name, cos, cos_name);
  }
  if (cos.ndim == 3) {
    require(!draft.layout.packed() || problem.positions.boundaries.data != nullptr, cos_name,
            " must have shape [rows, width] for layout thd without cu_seqlens, but has ",
            shape_of(cos));
    require(cos.shape[0] == problem.positions.sequence_count || cos.shape[0] == 1, cos_name,
            " must hold one table, or one for each of the ", problem.positions.sequence_count,
            " sequences, but has shape ", shape_of(cos));
  }
  problem.tables.of_axis[axis] = {table_view(cos), table_view(given(sin) ? sin : cos),
                                  cos.shape[cos.ndim - 2]};
}

void add_second_axis(Draft& draft, const ropekit_tables& tables, const ropekit_window& window) {
  const ropekit_tensor& second = tables.second_cos;
  require(given(tables.cos) && window.blocks == 2,
          "second_cos needs cos, sin and a window of 2 blocks, but blocks is ", window.blocks);
  admit_table(draft, second, "second_cos");
  require(given(tables.second_sin), "second_sin must be given beside second_cos");
  require_type(second.dtype == tables.cos.dtype, "second_cos must have the type of cos, ",
               dtype_name(tables.cos.dtype), ", but got ", dtype_name(second.dtype));
  require(second.shape[second.ndim - 1] == tables.cos.shape[tables.cos.ndim - 1],
          "second_cos must be as wide as cos, ", shape_of(tables.cos), ", but has shape ",
          shape_of(second));
  add_axis(draft, 1, second, "second_cos", tables.second_sin, "second_sin");

  Positions& positions = draft.job.problem.positions;
  positions.on_grid = tables.grid_width != 0;
  require(tables.grid_width >= 0 && tables.grid_width <= kMaxTokens,
          "grid_width must lie in [0, 2^31), but got ", tables.grid_width);
  require(!positions.on_grid || positions.given.dtype == ROPEKIT_NO_DTYPE,
          "grid_width must be 0 beside positions, but got ", tables.grid_width);
  positions.grid_width = Divider::by(tables.grid_width);
}

void add_columns(Problem& problem, const ropekit_tables& tables, const ropekit_window& window) {
  const ropekit_tensor& table = first_table(tables);
  Tables& result = problem.tables;
  const int64_t width = table.shape[table.ndim - 1];
  const int64_t channels = result.one_per_block ? window.rotary_dim / 2 : window.rotary_dim;
  require(width == channels || width == channels / 2, first_table_name(tables), " must be ",
          channels / 2, " wide (per pair) or ", channels, " (per channel) for rotary_dim ",
          window.rotary_dim, ", but has shape ", shape_of(table));

  const uint32_t block_pairs = problem.window.block_pairs.divisor;
  const bool per_channel = width == channels;
  const bool adjacent = window.pairing == ROPEKIT_INTERLEAVED;
  result.block_step = result.one_per_block ? 0 : block_pairs * (per_channel ? 2 : 1);
  result.pair_step = per_channel && adjacent ? 2 : 1;
  result.partner_step = !per_channel ? 0 : adjacent ? 1 : block_pairs;
}

// Positions that come from no tensor are known on the host, for a GPU call too.
void check_implied_positions(const Draft& draft) {
  const Problem& problem = draft.job.problem;
  const Positions& positions = problem.positions;
  // The position of a padding token is never an error, and only the slots say which those are.
  if (draft.job.stages.slots.data != nullptr || problem.tokens.count == 0) return;
  const auto check = [&](int64_t index) {
    const int64_t step = problem.tokens.batch_is_inner ? draft.layout.batch() : 1;
    find_position(problem, static_cast<uint32_t>(index * step),
                  [](const Fault& fault) { raise(fault); });
  };
  check(0);
  check(draft.layout.length() - 1);
  check(std::min<int64_t>(positions.grid_width.divisor, draft.layout.length()) - 1);
}

}  // namespace

ropekit_window window_of(Draft& draft, const Angles& angles) {
  const Operand* operands = draft.job.problem.operands;
  const bool has_k = operands[kK].head_size != 0 || operands[kK].heads != 0;
  const ropekit_window window =
      angles.tables != nullptr ? window_of_tables(draft, *angles.tables) : angles.geometry->window;
  if (draft.layout.joins_heads()) {
    require(window.rotary_offset >= 0, "layout bsd needs one head size for q and k, so ",
            "rotary_offset must not be negative, but got ", window.rotary_offset);
    require(angles.geometry != nullptr || window.rotary_dim == operands[kQ].head_size,
            "with tables, layout bsd is one head that turns whole, since tables do not give the ",
            "head size; rotary_dim is ", window.rotary_dim, " and the last dimension of q is ",
            operands[kQ].head_size, ". View q as bshd");
  }
  if (window.rotary_offset < 0) {
    complete_window(window, operands[kQ].head_size, "the head size of q");
    if (has_k) complete_window(window, operands[kK].head_size, "the head size of k");
    return window;
  }
  require(angles.geometry == nullptr || operands[kQ].head_size == angles.geometry->head_dim,
          "the head size of q must be the rope's head_dim, ",
          angles.geometry != nullptr ? angles.geometry->head_dim : 0, ", but got ",
          operands[kQ].head_size);
  require(!has_k || operands[kK].head_size == operands[kQ].head_size,
          "the head size of k must be that of q, ", operands[kQ].head_size,
          ", unless rotary_offset is negative, but got ", operands[kK].head_size);
  return window;
}

void add_window(Problem& problem, const ropekit_window& window, bool adjoint) {
  const bool input_adjacent = window.pairing != ROPEKIT_HALF;
  const bool output_adjacent = window.pairing == ROPEKIT_INTERLEAVED;
  problem.window = {.pairs = static_cast<uint32_t>(window.rotary_dim / 2),
                    .block_pairs = Divider::by(window.rotary_dim / 2 / window.blocks),
                    .reads_adjacent = adjoint ? output_adjacent : input_adjacent,
                    .writes_adjacent = adjoint ? input_adjacent : output_adjacent,
                    .has_blocks = window.blocks > 1,
                    .adjoint = adjoint};
  for (const uint32_t index : {kQ, kK}) {
    Operand& operand = problem.operands[index];
    if (operand.heads == 0) continue;
    const int64_t start = window.rotary_offset + (window.rotary_offset < 0 ? operand.head_size : 0);
    operand.window_start = static_cast<uint32_t>(start);
    operand.window_width = static_cast<uint32_t>(window.rotary_dim);
    require(!operand.in_place || input_adjacent == output_adjacent || problem.tokens.count == 0,
            "pairing interleaved_to_half moves channels, so it cannot run in place");
  }
}

void add_tables(Draft& draft, const ropekit_tables& tables, const ropekit_window& window) {
  Problem& problem = draft.job.problem;
  const ropekit_tensor& table = first_table(tables);
  problem.source = given(tables.angles) ? Source::angles : Source::cos_sin;
  problem.tables.dtype = table.dtype;
  problem.tables.one_per_block = given(tables.second_cos);
  add_axis(draft, 0, table, first_table_name(tables), tables.sin, "sin");
  if (problem.tables.one_per_block) {
    add_second_axis(draft, tables, window);
  } else {
    require(!given(tables.second_sin) && tables.grid_width == 0,
            "second_sin and grid_width need second_cos, which was not given");
  }
  add_columns(problem, tables, window);

  require(tables.rounding == ROPEKIT_ROUND_ONCE || tables.rounding == ROPEKIT_ROUND_EAGER,
          "rounding must be a ropekit_rounding, but got ", tables.rounding);
  if (tables.rounding == ROPEKIT_ROUND_EAGER) {
    require(given(tables.cos), "rounding \"eager\" needs cos and sin, but got angles");
    require_type(table.dtype == problem.dtype, "rounding \"eager\" needs cos and sin in the type ",
                 "of q, ", dtype_name(problem.dtype), ", but got ", dtype_name(table.dtype));
    problem.window.eager = true;
  }
  if (problem.positions.given.data == nullptr && problem.positions.plain) {
    check_implied_positions(draft);
  }
}

void add_frequencies(Draft& draft, const Angles& angles) {
  const Geometry& geometry = *angles.geometry;
  const Spectrum& spectrum = *angles.spectrum;
  Job& job = draft.job;
  Problem& problem = job.problem;
  problem.source = Source::frequencies;
  problem.amplitude = spectrum.amplitude;
  const bool radians = rates_are_radians(problem.dtype == ROPEKIT_FLOAT64, problem.positions);
  std::memcpy(job.frequencies.rates,
              radians ? static_cast<const void*>(spectrum.radians.data()) : spectrum.turns.data(),
              problem.window.pairs * sizeof(uint64_t));
  std::copy_n(geometry.axis_of_pair.begin(), problem.window.pairs, job.frequencies.axis_of_pair);

  Positions& positions = problem.positions;
  require(!geometry.needs_positions || positions.given.dtype != ROPEKIT_NO_DTYPE,
          "an axial rope needs positions, with a row for each of its ", geometry.axis_count,
          " axes: a token's index does not say where it lies on the grid");
  // A shift has deltas in place of positions.
  if (angles.max_length == 0 || job.stages.data_is_paged) return;
  const bool implied = positions.given.data == nullptr && positions.plain;
  positions.max_length = angles.max_length;
  positions.plain = false;
  if (implied) check_implied_positions(draft);
}

}  // namespace ropekit::core
