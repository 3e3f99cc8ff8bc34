// What a kernel is given. It travels by value, so a captured graph needs nothing to stay alive.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/tensors.hpp"
#include "cuda/fault_record.hpp"
#include "cuda/plan.hpp"

namespace ropekit::gpu {

template <class Path>
using ViewFor = std::conditional_t<Path::allows(kGenericLayout), core::View, core::CompactView>;

template <class Path>
using ProblemFor = core::BasicProblem<ViewFor<Path>>;

// Without kGenericLayout, AccessPattern has found that every stride fits.
inline void assign(core::CompactView& to, const core::View& from) {
  to = {{from.data, static_cast<uint32_t>(from.outer), static_cast<uint32_t>(from.inner),
         static_cast<uint32_t>(from.head), from.dtype}};
}
inline void assign(core::View& to, const core::View& from) { to = from; }

template <class V>
void assign(core::BasicProblem<V>& to, const core::Problem& from) {
  using Scalar = typename V::Scalar;
  static_cast<core::ProblemSettings&>(to) = from;
  static_cast<core::PositionSettings&>(to.positions) = from.positions;
  assign(to.positions.given, from.positions.given);
  assign(to.positions.offsets, from.positions.offsets);
  assign(to.positions.cu_seqlens, from.positions.cu_seqlens);
  assign(to.slots.given, from.slots.given);
  to.slots.page_size = from.slots.page_size;
  to.slots.count = from.slots.count;
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    auto& operand = to.operands[index];
    const core::Operand& source = from.operands[index];
    static_cast<core::OperandShape&>(operand) = source;
    assign(operand.in, source.in);
    for (const uint32_t output : {core::kResult, core::kCache}) {
      assign(operand.outputs[output].rows, source.outputs[output].rows);
      operand.outputs[output].scale = static_cast<Scalar>(source.outputs[output].scale);
      operand.outputs[output].scales = source.outputs[output].scales;
    }
    operand.norm = source.norm.as<Scalar>();
  }
  for (const uint32_t axis : {0, 1}) {
    assign(to.tables[axis].cos, from.tables[axis].cos);
    assign(to.tables[axis].sin, from.tables[axis].sin);
    to.tables[axis].rows = from.tables[axis].rows;
  }
  // A CompactView has no stride between channels.
  if (std::is_same_v<V, core::CompactView> && from.uses(kTables)) {
    const core::View& table = from.tables[0].cos;
    const auto stride = static_cast<uint32_t>(table.channel / core::element_bytes(table.dtype));
    const auto [block_step, pair_step, partner_step] = from.columns;
    to.columns = {block_step * stride, pair_step * stride, partner_step * stride};
  }
}

template <class Path, int kMaxPairs = core::kMaxPairs>
struct KernelArgs {
  // A path that always has tables leaves the frequencies' bytes out of the launch.
  static constexpr int kPairs = Path::needs(kTables) ? 8 : kMaxPairs;

  // First, so that its settings share a line of the constant cache with CUDA's own.
  ProblemFor<Path> problem;
  Tiling tiling;
  FaultRecord* faults;
  core::EncodedFrequencies<kPairs> frequencies;

  void fill(const core::Job& job, const Plan& plan, FaultRecord* record) {
    tiling = plan.tiling;
    assign(problem, job.problem);
    problem.features = plan.features;
    faults = record;
    if (problem.uses(kTables) || problem.window.pairs == 0) return;
    std::copy_n(job.frequencies.axes, std::size(frequencies.axes), frequencies.axes);
    std::copy_n(job.frequencies.words, problem.window.pairs, frequencies.words);
  }
};

}  // namespace ropekit::gpu
