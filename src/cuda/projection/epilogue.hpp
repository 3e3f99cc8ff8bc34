// The public epilogue, for a Job: with the library's own lookup of positions and slots, and with
// its fault record.
#pragma once

#include "core/projection.hpp"
#include "core/tokens.hpp"
#include "cuda/fault_record.hpp"
#include "ropekit/epilogue/tile.hpp"

namespace ropekit::gpu {

// A Problem's tokens. The whole Problem would not fit in the kernel's parameters.
struct TokenProblem : core::ProblemSettings {
  core::Positions positions;
  core::BasicSlots<core::View> slots;
};

struct ProjectionArgs {
  epilogue::Arguments arguments;
  TokenProblem problem;
  FaultRecord* faults;
  uint32_t head_size;

  static ProjectionArgs of(const core::Job& job, const core::Projection& projection,
                           FaultRecord* faults);
};

// Tokens as epilogue::TokenArrays describes them.
template <class T>
class ProjectionTokens {
  using Path = core::FastPath<core::kPositions | core::kAxes | core::kOffsets | core::kMaxLength |
                              core::kCuSeqlens | core::kStore>;

 public:
  struct Token {
    const TokenProblem& problem;
    core::TokenInfo info;
    int32_t slot;
    bool rotates;

    [[nodiscard]] ROPEKIT_INLINE int64_t position(uint32_t axis) const {
      return core::lookup<Path>(problem).position(info, axis);
    }
  };

  // Every column of tiles looks its rows up again, so only the first one `reports` faults.
  ROPEKIT_INLINE ProjectionTokens(const ProjectionArgs& args, bool reports)
      : args_(args), reports_(reports) {}

  [[nodiscard]] ROPEKIT_INLINE Token at(uint32_t row) const {
    const TokenProblem& problem = args_.problem;
    if (reports_) check_shared_tensors(row);
    const core::TokenInfo info = core::lookup<Path>(problem).locate(
        problem.tokens.at(row), [&](const core::Fault& fault) { report(fault); });
    return {problem, info, info.slot, info.action == core::TokenAction::rotate};
  }

 private:
  ROPEKIT_INLINE void report(const core::Fault& fault) const {
    if (reports_) args_.faults->record(fault);
  }

  // Each row checks a share of cu_seqlens and of the scales.
  ROPEKIT_INLINE void check_shared_tensors(uint32_t row) const {
    const TokenProblem& problem = args_.problem;
    const uint32_t step = problem.tokens.count;
    if (Path::uses(problem, core::kCuSeqlens)) {
      ROPEKIT_NO_UNROLL
      for (uint32_t index = row; index <= problem.positions.sequence_count; index += step) {
        core::lookup<Path>(problem).check_boundary(
            index, [&](const core::Fault& fault) { report(fault); });
      }
    }
    if ((problem.features & core::kScaleTensors) == 0) return;
    ROPEKIT_NO_UNROLL
    for (uint32_t index = 0; index < core::kOperandCount; ++index) {
      const epilogue::Operand& operand = args_.arguments.operands[index];
      ROPEKIT_NO_UNROLL
      for (uint32_t head = row; head < operand.heads; head += step) {
        const float scale = operand.output.scale_of<T>(head);
        if (device::Scale<float>::is_valid(scale)) continue;
        report(core::scale_fault(index, operand.output.by_slot ? core::kCache : core::kResult, head,
                                 scale));
      }
    }
  }

  const ProjectionArgs& args_;
  bool reports_;
};

template <class T>
struct ProjectionEpilogue : ProjectionArgs {
  template <int kMmas, int kColumns, class Quad>
  ROPEKIT_INLINE void operator()(const epilogue::ThreadTile<kMmas, kColumns>& tile,
                                 float* accumulators, const Quad& quad) const {
    const ProjectionTokens<T> tokens(*this, tile.first_column == 0);
    if (head_size == kColumns) {
      epilogue::finish_tile<T, kColumns>(arguments, tokens, tile, accumulators, quad);
    } else {
      epilogue::finish_tile<T, kColumns / 2>(arguments, tokens, tile, accumulators, quad);
    }
  }
};

}  // namespace ropekit::gpu
