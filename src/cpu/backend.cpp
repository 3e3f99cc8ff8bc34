#include "cpu/backend.hpp"

#include <algorithm>
#include <memory>
#include <vector>

#include "core/angles.hpp"
#include "core/slot_set.hpp"
#include "core/tensors.hpp"
#include "cpu/isa.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace ropekit::cpu {
namespace {

const Kernels& kernels_for([[maybe_unused]] const core::Problem& problem) {
  [[maybe_unused]] const Isa isa = current_isa();
#if defined(__x86_64__)
  // A block that fills only AVX2's vector takes whole ones of those, and not masked wider ones.
  const uint32_t block_pairs = problem.window.block_pairs.divisor;
  const bool is_narrow = problem.dtype != ROPEKIT_FLOAT64 && block_pairs >= Plan::kMaxLanes / 2 &&
                         block_pairs < Plan::kMaxLanes;
  if (isa == Isa::avx512) return is_narrow ? avx2::kernels : avx512::kernels;
  if (isa == Isa::avx2) return avx2::kernels;
#endif
  return baseline::kernels;
}

void check_scales(const core::Problem& problem) {
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    const core::Operand& operand = problem.operands[index];
    for (const uint32_t output : {core::kResult, core::kCache}) {
      for (uint32_t head = 0; head < operand.heads; ++head) {
        const auto scale = operand.outputs[output].scale_of<double>(head);
        if (!device::Scale<double>::is_valid(scale))
          core::raise(core::scale_fault(index, output, head, scale));
      }
    }
  }
}

// Raises any fault before the first write. Returns how many tokens exist.
uint32_t check_values(const core::Problem& problem) {
  const auto lookup = core::lookup(problem);
  uint32_t tokens = problem.tokens.count;
  if (problem.uses(core::kCuSeqlens)) {
    const uint32_t sequences = problem.positions.sequence_count;
    for (uint32_t i = 0; i <= sequences; ++i) lookup.check_boundary(i, core::raise);
    if (problem.uses(core::kTokensEndEarly))
      tokens = static_cast<uint32_t>(lookup.boundary(sequences));
  }
  if (problem.uses(core::kTables | core::kFractional | core::kMaxLength | core::kSlots)) {
    for (uint32_t i = 0; i < tokens; ++i) lookup.locate(problem.tokens.at(i), core::raise);
  }
  if (problem.uses(core::kScaleTensors)) check_scales(problem);
  return tokens;
}

double data_bytes(const core::Problem& problem) {
  double channels = 0;
  for (const core::Operand& operand : problem.operands) {
    channels +=
        static_cast<double>(operand.heads) * (operand.window_width + operand.visited_unrotated());
  }
  return channels * problem.tokens.count * static_cast<double>(core::element_bytes(problem.dtype));
}

// The memory is taken before the first write, so the tokens are cut into parts in advance.
void rotate_with_heap_scratch(const core::Job& job, const Plan& plan, int64_t tokens) {
  constexpr int64_t kMaxParts = 16;
  const Kernels& kernels = kernels_for(job.problem);
  const int64_t parts = std::min(tokens, kMaxParts);
  const size_t size = Plan::kScratchArrays * Plan::array_size(plan.scratch_channels);
  const std::unique_ptr<double[]> scratch(new double[parts * size]);
  for_ranges(job.parallel_for, parts, data_bytes(job.problem), [&](int64_t begin, int64_t end) {
    kernels.rotate(job, plan, scratch.get() + begin * size,
                   static_cast<uint32_t>(tokens * begin / parts),
                   static_cast<uint32_t>(tokens * end / parts));
  });
}

template <class Real>
void sum_parameter_grad(const core::GradWorkspace& workspace,
                        const core::ParameterGrad& parameter) {
  for (int64_t element = 0; element < parameter.count; ++element) {
    const Real* column = static_cast<const Real*>(workspace.data) + parameter.column_of(element);
    double sum = 0;
    for (int64_t row = 0; row < workspace.rows; ++row) {
      for (int64_t head = 0; head < parameter.summed_heads; ++head)
        sum += column[row * workspace.columns + head * parameter.head_size];
    }
    parameter.write(element, sum);
  }
}

template <class Real>
void norm_backward_in(const core::Job& job, const core::NormBackward& backward) {
  const Kernels& kernels = kernels_for(job.problem);
  const core::GradWorkspace& workspace = backward.workspace;
  const int64_t tokens = check_values(job.problem);
  const int64_t rows = workspace.rows;
  for_ranges(job.parallel_for, rows, data_bytes(job.problem), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      Real* sums = static_cast<Real*>(workspace.data) + row * workspace.columns;
      std::fill_n(sums, workspace.columns, Real{0});
      kernels.norm_backward(job, backward, sums, static_cast<uint32_t>(tokens * row / rows),
                            static_cast<uint32_t>(tokens * (row + 1) / rows));
    }
  });
  for (const core::ParameterGrad& parameter : backward.parameters)
    sum_parameter_grad<Real>(workspace, parameter);
}

}  // namespace

void rotate(const core::Job& job) {
  const Kernels& kernels = kernels_for(job.problem);
  const uint32_t tokens = check_values(job.problem);
  if (tokens == 0) return;
  const Plan plan(job.problem);
  if (plan.scratch_channels > Plan::kStackChannels)
    return rotate_with_heap_scratch(job, plan, tokens);
  for_ranges(job.parallel_for, tokens, data_bytes(job.problem), [&](int64_t begin, int64_t end) {
    kernels.rotate(job, plan, nullptr, static_cast<uint32_t>(begin), static_cast<uint32_t>(end));
  });
}

void shift(core::Job& job) {
  const uint32_t tokens = job.problem.tokens.count;
  std::vector<uint64_t> workspace(core::SlotSet::words_for(tokens), core::SlotSet::kEmpty);
  const core::SlotSet set(workspace.data(), tokens);
  for (uint32_t number = 0; number < tokens; ++number) set.insert(job.problem, number, core::raise);
  job.problem.slots.given = set.distinct_slots(job.problem.tokens);
  rotate(job);
}

void write_tables(const core::Job& job, const core::TableOutput& output) {
  const core::Problem& problem = job.problem;
  const uint32_t tokens = check_values(problem);
  constexpr double kBytesAsSlowAsASine = 256;
  const double cost = kBytesAsSlowAsASine * tokens * problem.window.pairs;
  for_ranges(job.parallel_for, tokens, cost, [&](int64_t begin, int64_t end) {
    for (auto number = static_cast<uint32_t>(begin); number < end; ++number) {
      const core::TokenInfo info = core::lookup(problem).locate(problem.tokens.at(number));
      for (uint32_t pair = 0; pair < problem.window.pairs; ++pair)
        core::write_table_entry(problem, job.frequencies, output, info, pair);
    }
  });
}

void norm_backward(const core::Job& job, const core::NormBackward& backward) {
  if (job.problem.dtype == ROPEKIT_FLOAT64) return norm_backward_in<double>(job, backward);
  norm_backward_in<float>(job, backward);
}

}  // namespace ropekit::cpu
