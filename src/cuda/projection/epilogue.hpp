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

  ROPEKIT_INLINE void prefetch(uint32_t row) const {
    const TokenProblem& problem = args_.problem;
    const core::Token token = problem.tokens.at(row);
    if (Path::uses(problem, core::kPositions))
      epilogue::prefetch(problem.positions.given.at(token));
    if (Path::uses(problem, core::kSlots)) epilogue::prefetch(problem.slots.given.at(token));
  }

  [[nodiscard]] ROPEKIT_INLINE Token at(uint32_t row) const {
    const TokenProblem& problem = args_.problem;
    if (core::unlikely(reports_)) check_shared_tensors(row);
    const auto lookup = core::lookup<Path>(problem);
    const core::Token token = problem.tokens.at(row);
    // The steps of `locate`, with the slot's load in flight beside the position's.
    const bool has_slots = Path::uses(problem, core::kSlots);
    const core::RawIndex raw = has_slots ? problem.slots.given.load_index(token) : core::RawIndex{};
    const auto pending = lookup.load(token);
    const int64_t slot = problem.slots.given.decode(raw);
    core::TokenInfo info = lookup.resolve(pending, [&](const core::Fault& fault) {
      if (slot >= 0) report(fault);
    });
    if (has_slots) {
      info.slot = lookup.resolve_slot(token, slot, info.action,
                                      [&](const core::Fault& fault) { report(fault); });
    }
    return {problem, info, info.slot, info.action == core::TokenAction::rotate};
  }

 private:
  ROPEKIT_INLINE void report(const core::Fault& fault) const {
    if (core::unlikely(reports_)) args_.faults->record(fault);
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

// A kernel for two head sizes would miss the instruction cache, and take a tenth longer where the
// epilogue decides.
template <class T, int kHeadSize>
struct ProjectionEpilogue : ProjectionArgs {
  ROPEKIT_INLINE void prefetch(const epilogue::TileExtent& tile, uint32_t lane) const {
    epilogue::prefetch_tile<T, kHeadSize>(arguments, ProjectionTokens<T>(*this, false), tile, lane);
  }

  template <class Tile, class Quad>
  ROPEKIT_INLINE void operator()(const Tile& tile, float* accumulators, const Quad& quad) const {
    const ProjectionTokens<T> tokens(*this, tile.first_column == 0);
    epilogue::finish_tile<T, kHeadSize>(arguments, tokens, tile, accumulators, quad);
  }
};

// Calls body(T{}, head_size) with the problem's data type, and its head size as a constant.
template <class Body>
void with_projection_types(const core::Problem& problem, const Body& body) {
  core::with_type<device::BFloat16, device::Float16>(problem.dtype, [&](auto type) {
    switch (problem.operands[core::kQ].head_size) {
      case 64: return body(type, std::integral_constant<int, 64>{});
      case 128: return body(type, std::integral_constant<int, 128>{});
      default: return body(type, std::integral_constant<int, 256>{});
    }
  });
}

}  // namespace ropekit::gpu
