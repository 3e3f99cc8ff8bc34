// Validates the window, and the tables or frequencies that rotate it.
#include <algorithm>

#include "core/error.hpp"
#include "core/job_builder.hpp"

namespace ropekit::core {
namespace {

NamedTensor first_table(const ropekit_tables& tables) {
  return given(tables.angles) ? NamedTensor{tables.angles, "angles"}
                              : NamedTensor{tables.cos, "cos"};
}

int64_t width_of(const ropekit_tensor& table) { return table.shape[table.ndim - 1]; }

void admit_table(JobBuilder& builder, NamedTensor table) {
  builder.accesses.reads(table.tensor, table.name, kDataTypes);
  require(table.tensor.ndim >= 2 && table.tensor.ndim <= 4, table.name,
          " must have shape [rows, width], [batch or 1, rows, width] or [batch or 1, rows, heads, "
          "width], but has ",
          shape_of(table.tensor));
}

ropekit_window window_of_tables(JobBuilder& builder, const ropekit_tables& tables) {
  const int64_t head_size = builder.problem.operands[kQ].head_size;
  if (tables.window.rotary_dim != ROPEKIT_NO_ROTATION) {
    require(given(tables.cos) == given(tables.sin) && given(tables.cos) != given(tables.angles),
            "either cos and sin, or angles, must be given, but got",
            given(tables.cos) ? " cos" : "", given(tables.sin) ? " sin" : "",
            given(tables.angles) ? " angles" : "",
            given(tables.cos) || given(tables.sin) || given(tables.angles) ? "" : " none");
    const NamedTensor table = first_table(tables);
    admit_table(builder, table);
    require(tables.window.rotary_dim != 0 || width_of(table.tensor) == head_size,
            "rotary_dim must be given unless the table is as wide as the head, since a per-pair ",
            "table and a partial per-channel one look alike; ", table.name, " is ",
            width_of(table.tensor), " wide and the head size is ", head_size);
  }
  return complete_window(tables.window, head_size, "the head size of q");
}

View table_view(const ropekit_tensor& table) {
  return table.ndim == 2 ? view_of(table, -1, 0) : view_of(table, 0, 1, table.ndim == 4 ? 2 : -1);
}

void add_axis(JobBuilder& builder, int axis, NamedTensor first, NamedTensor sin) {
  Problem& problem = builder.problem;
  const auto& [cos, name] = first;
  if (given(sin.tensor)) {
    admit_table(builder, sin);
    require_alike(sin.tensor, sin.name, cos, name);
  }
  require(cos.ndim != 3 || !builder.layout.packed() || problem.uses(kCuSeqlens), name,
          " must have shape [rows, width] for layout thd without cu_seqlens, but has ",
          shape_of(cos));
  require(cos.ndim == 2 || cos.shape[0] == problem.positions.sequence_count || cos.shape[0] == 1,
          name, " must hold one table, or one for each of the ", problem.positions.sequence_count,
          " sequences, but has shape ", shape_of(cos));
  if (cos.ndim == 4) {
    for (const uint32_t index : {kQ, kK}) {
      const uint32_t heads = problem.operands[index].heads;
      require(cos.shape[2] == heads || (index == kK && !builder.has_k), name, " has shape ",
              shape_of(cos), ", which is [batch or 1, rows, heads, width], but ",
              index == kQ ? "q" : "k", " has ", heads,
              " heads. A table for all heads has no dimension for them");
    }
    builder.set(kTablesPerHead, cos.shape[2] != 1);  // with no heads, there is no first row to read
  }
  problem.tables[axis] = {table_view(cos), table_view(given(sin.tensor) ? sin.tensor : cos),
                          cos.shape[cos.ndim == 2 ? 0 : 1]};
}

void add_second_axis(JobBuilder& builder, const ropekit_tables& tables,
                     const ropekit_window& window) {
  const ropekit_tensor& second = tables.second_cos;
  require(given(tables.cos) && window.blocks == 2,
          "second_cos needs cos, sin and a window of 2 blocks, but blocks is ", window.blocks);
  admit_table(builder, {second, "second_cos"});
  require(given(tables.second_sin), "second_sin must be given beside second_cos");
  require_type(second.dtype == tables.cos.dtype, "second_cos must have the type of cos, ",
               dtype_name(tables.cos.dtype), ", but got ", dtype_name(second.dtype));
  require(width_of(second) == width_of(tables.cos), "second_cos must be as wide as cos, ",
          shape_of(tables.cos), ", but has shape ", shape_of(second));
  add_axis(builder, 1, {second, "second_cos"}, {tables.second_sin, "second_sin"});

  require(tables.grid_width >= 0 && tables.grid_width <= kMaxTokens,
          "grid_width must lie in [0, 2^31), but got ", tables.grid_width);
  require(tables.grid_width == 0 || !builder.problem.uses(kPositions),
          "grid_width must be 0 beside positions, but got ", tables.grid_width);
  builder.problem.positions.grid_width = Divider::by(tables.grid_width);
  builder.set(kSecondTable);
  builder.set(kGrid, tables.grid_width != 0);
}

TableColumns columns_of(const Problem& problem, NamedTensor table, const ropekit_window& window) {
  const int64_t width = width_of(table.tensor);
  const bool one_per_block = problem.uses(kSecondTable);
  const int64_t channels = one_per_block ? window.rotary_dim / 2 : window.rotary_dim;
  require(width == channels || width == channels / 2, table.name, " must be ", channels / 2,
          " wide (per pair) or ", channels, " (per channel) for rotary_dim ", window.rotary_dim,
          ", but has shape ", shape_of(table.tensor));

  const uint32_t block_pairs = problem.window.block_pairs.divisor;
  const bool per_channel = width == channels;
  const bool interleaved = window.pairing == ROPEKIT_INTERLEAVED;
  return {.block_step = one_per_block ? 0 : block_pairs * (per_channel ? 2 : 1),
          .pair_step = per_channel && interleaved ? 2U : 1U,
          .partner_step = !per_channel  ? 0
                          : interleaved ? 1
                                        : block_pairs};
}

void add_rounding(JobBuilder& builder, const ropekit_tables& tables) {
  require(tables.rounding == ROPEKIT_ROUND_ONCE || tables.rounding == ROPEKIT_ROUND_EAGER,
          "rounding must be a ropekit_rounding, but got ", tables.rounding);
  if (tables.rounding == ROPEKIT_ROUND_ONCE) return;
  const Problem& problem = builder.problem;
  require(!problem.uses(kNorm) || problem.uses(kRoundBetween),
          "rounding \"eager\" cannot be combined with norm");
  require(given(tables.cos), "rounding \"eager\" needs cos and sin, but got angles");
  require_type(tables.cos.dtype == problem.dtype,
               "rounding \"eager\" needs cos and sin in the type ", "of q, ",
               dtype_name(problem.dtype), ", but got ", dtype_name(tables.cos.dtype));
  builder.set(kEager);
}

}  // namespace

ropekit_window window_of(JobBuilder& builder, const AngleSource& source) {
  const int64_t of_q = builder.problem.operands[kQ].head_size;
  const int64_t of_k = builder.has_k ? builder.problem.operands[kK].head_size : of_q;
  const ropekit_window window = source.tables != nullptr ? window_of_tables(builder, *source.tables)
                                                         : source.geometry->window;
  if (builder.layout.joins_heads()) {
    require(window.rotary_offset >= 0, "layout bsd needs one head size for q and k, so ",
            "rotary_offset must not be negative, but got ", window.rotary_offset);
    require(source.geometry != nullptr || window.rotary_dim == of_q,
            "with tables, layout bsd is one head that turns whole, since tables do not give the ",
            "head size; rotary_dim is ", window.rotary_dim, " and the last dimension of q is ",
            of_q, ". View q as bshd");
  }
  if (window.rotary_offset < 0) {
    check_window_fits(window, of_q, "the head size of q");
    check_window_fits(window, of_k, "the head size of k");
    return window;
  }
  const int64_t head_dim = source.geometry != nullptr ? source.geometry->head_dim : of_q;
  require(of_q == head_dim, "the head size of q must be the rope's head_dim, ", head_dim,
          ", but got ", of_q);
  require(of_k == of_q, "the head size of k must be that of q, ", of_q,
          ", unless rotary_offset is negative, but got ", of_k);
  return window;
}

void add_window(JobBuilder& builder, const ropekit_window& window, bool adjoint) {
  if (window.rotary_dim == 0) return;
  Problem& problem = builder.problem;
  const bool input_interleaved = window.pairing != ROPEKIT_HALF;
  const bool output_interleaved = window.pairing == ROPEKIT_INTERLEAVED;
  problem.window = {static_cast<uint32_t>(window.rotary_dim / 2),
                    Divider::by(window.rotary_dim / 2 / window.blocks)};
  builder.set(kReadsInterleaved, adjoint ? output_interleaved : input_interleaved);
  builder.set(kWritesInterleaved, adjoint ? input_interleaved : output_interleaved);
  builder.set(kBlocks, window.blocks > 1);
  for (Operand& operand : std::span(problem.operands, builder.has_k ? 2 : 1)) {
    operand.window_start = static_cast<uint32_t>(
        window.rotary_offset + (window.rotary_offset < 0 ? operand.head_size : 0));
    operand.window_width = static_cast<uint32_t>(window.rotary_dim);
    require(!operand.in_place || input_interleaved == output_interleaved ||
                problem.tokens.count == 0 || operand.heads == 0,
            "pairing interleaved_to_half moves channels, so it cannot run in place");
  }
}

void add_tables(JobBuilder& builder, const ropekit_tables& tables, const ropekit_window& window,
                bool adjoint) {
  builder.set(kTables);
  builder.set(kAngleTables, given(tables.angles));
  builder.set(kAdjointTables, adjoint);
  add_axis(builder, 0, first_table(tables), {tables.sin, "sin"});
  if (given(tables.second_cos)) {
    add_second_axis(builder, tables, window);
  } else {
    require(!given(tables.second_sin) && tables.grid_width == 0,
            "second_sin and grid_width need second_cos, which was not given");
  }
  builder.problem.columns = columns_of(builder.problem, first_table(tables), window);
  add_rounding(builder, tables);
}

void add_frequencies(JobBuilder& builder, const AngleSource& source, bool adjoint) {
  const Geometry& geometry = *source.geometry;
  const Frequencies& frequencies = *source.frequencies;
  Problem& problem = builder.problem;
  const uint32_t pairs = problem.window.pairs;
  problem.amplitude = {frequencies.amplitude,
                       adjoint ? -frequencies.amplitude : frequencies.amplitude};

  auto& encoded = builder.job.frequencies;
  const bool radians = problem.dtype == ROPEKIT_FLOAT64 || needs_radians<AnyPath, float>(problem);
  std::memcpy(
      encoded.words,
      radians ? static_cast<const void*>(frequencies.inv_freq.data()) : frequencies.turns.data(),
      pairs * sizeof(uint64_t));
  std::ranges::fill(encoded.axes, 0);
  for (uint32_t pair = 0; problem.uses(kAxes) && pair < pairs; ++pair) {
    encoded.axes[pair / encoded.kAxesPerWord] |=
        uint32_t{geometry.axis_of_pair[pair]} << (pair % encoded.kAxesPerWord * encoded.kAxisBits);
  }

  if (problem.uses(kShift)) return;  // it has deltas in place of positions
  require(!geometry.needs_positions || problem.uses(kPositions),
          "an axial rope needs positions, with a row for each of its ", geometry.axis_count,
          " axes: a token's index does not say where it lies on the grid");
  problem.positions.max_length = source.max_length;
  builder.set(kMaxLength, source.max_length != 0);
}

}  // namespace ropekit::core
