#include "cpu/plan.hpp"

#include <algorithm>

#include "core/tensors.hpp"

namespace ropekit::cpu {
namespace {

bool is_dense(const core::Problem& problem, const core::View& view) {
  return view.dtype == problem.dtype && view.channel == core::element_bytes(view.dtype) &&
         view.channel > 1;  // FP8 has no vector loads
}

bool takes_data_as_is(const core::Problem& problem, const core::Output& output) {
  return output.rows.data == nullptr ||
         (is_dense(problem, output.rows) && output.scale == 1 && output.scales.data == nullptr);
}

bool can_fuse_norm(const core::Problem& problem, const core::Operand& operand) {
  constexpr core::Features kFusedOptions =
      core::kWeightPerHead | core::kPartialNorm | core::kNoWeight;
  return !problem.uses(core::kEager | (core::kNormOptions & ~kFusedOptions)) &&
         problem.dtype != ROPEKIT_FLOAT64 && operand.norm.over != core::NormOver::unrotated &&
         (problem.window.pairs == 0 || problem.window.block_pairs.divisor >= Plan::kMaxLanes) &&
         problem.window.pairs <= Plan::kBufferedPairs &&
         problem.uses(core::kReadsInterleaved) == problem.uses(core::kWritesInterleaved);
}

Loop loop_for(const core::Problem& problem, const core::Operand& operand) {
  if (operand.heads == 0 || operand.head_size == 0) return Loop::none;
  if (!is_dense(problem, operand.in) ||
      !takes_data_as_is(problem, operand.outputs[core::kResult]) ||
      !takes_data_as_is(problem, operand.outputs[core::kCache]) ||
      problem.uses(core::kTablesPerHead)) {
    return Loop::staged;
  }
  if (operand.norm.over == core::NormOver::nothing) return Loop::plain;
  return can_fuse_norm(problem, operand) ? Loop::fused : Loop::staged;
}

}  // namespace

Plan::Plan(const core::Problem& problem) {
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    const core::Operand& operand = problem.operands[index];
    loops[index] = loop_for(problem, operand);
    if (loops[index] == Loop::fused || loops[index] == Loop::staged) {
      scratch_channels =
          std::max(scratch_channels, core::ceil_div(operand.head_size, kMaxLanes) * kMaxLanes);
    }
  }
}

}  // namespace ropekit::cpu
