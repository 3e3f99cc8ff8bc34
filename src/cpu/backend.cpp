#include "cpu/backend.hpp"

#include <algorithm>
#include <vector>

#include "core/pairs.hpp"
#include "core/slot_set.hpp"
#include "core/tensors.hpp"
#include "cpu/isa.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace ropekit::cpu {
namespace {

const Kernels& current_kernels() {
  [[maybe_unused]] const Isa isa = current_isa();
#if defined(__x86_64__)
  if (isa == Isa::avx512) return avx512::kernels;
  if (isa == Isa::avx2) return avx2::kernels;
#endif
  return baseline::kernels;
}

// Returns how many tokens exist.
uint32_t check_indices(const core::Job& job) {
  const core::Problem& problem = job.problem;
  const core::Positions& positions = problem.positions;
  const auto raise = [](const core::Fault& fault) { core::raise(fault); };
  uint32_t tokens = problem.tokens.count;
  if (positions.boundaries.data != nullptr) {
    for (uint32_t i = 0; i <= positions.sequence_count; ++i) {
      core::check_boundary(problem, i, raise);
    }
    if (positions.tokens_end_early) {
      tokens = static_cast<uint32_t>(positions.boundaries.of_sequence(positions.sequence_count));
    }
  }
  if (problem.source != core::Source::frequencies || positions.fractional ||
      positions.max_length != 0 || job.stages.slots.data != nullptr) {
    for (uint32_t i = 0; i < tokens; ++i) core::locate(problem, &job.stages, i, raise);
  }
  return tokens;
}

double data_bytes(const core::Problem& problem) {
  double channels = 0;
  for (const core::Operand& operand : problem.operands) {
    channels += static_cast<double>(operand.heads) *
                (operand.visits_whole_head ? operand.head_size : operand.window_width);
  }
  return channels * problem.tokens.count * static_cast<double>(core::element_bytes(problem.dtype));
}

template <class Real>
void sum_weight_grad(const core::Job& job, const core::NormBackward& backward, uint32_t index) {
  const core::Operand& operand = job.problem.operands[index];
  const auto& target = backward.operands[index];
  const uint32_t heads = job.stages.norms[index].weight_per_head ? 1 : operand.heads;
  const Real* columns = static_cast<const Real*>(backward.workspace) + target.first_column;
  for (int64_t weight = 0; weight < target.grad_count; ++weight) {
    double sum = 0;
    for (int64_t row = 0; row < backward.workspace_rows; ++row) {
      for (int64_t head = 0; head < heads; ++head) {
        sum += columns[row * backward.workspace_columns + head * operand.head_size + weight];
      }
    }
    target.write_weight_grad(weight, operand.head_size, sum);
  }
}

template <class Real>
void norm_backward_in(const core::Job& job, const core::NormBackward& backward) {
  const Kernels& kernels = current_kernels();
  const int64_t tokens = check_indices(job);
  const int64_t rows = backward.workspace_rows;
  for_ranges(job.parallel_for, rows, data_bytes(job.problem), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      Real* sums = static_cast<Real*>(backward.workspace) + row * backward.workspace_columns;
      std::fill_n(sums, backward.workspace_columns, Real{0});
      kernels.norm_backward(job, backward, sums, static_cast<uint32_t>(tokens * row / rows),
                            static_cast<uint32_t>(tokens * (row + 1) / rows));
    }
  });
  for (const uint32_t index : {core::kQ, core::kK}) sum_weight_grad<Real>(job, backward, index);
}

}  // namespace

void rotate(const core::Job& job) {
  const Kernels& kernels = current_kernels();
  const uint32_t tokens = check_indices(job);
  for_ranges(job.parallel_for, tokens, data_bytes(job.problem), [&](int64_t begin, int64_t end) {
    kernels.rotate(job, static_cast<uint32_t>(begin), static_cast<uint32_t>(end));
  });
}

void shift(core::Job& job) {
  const uint32_t tokens = check_indices(job);
  std::vector<uint64_t> workspace(core::SlotSet::words_for(tokens), core::SlotSet::kEmpty);
  const core::SlotSet set(workspace.data(), tokens);
  for (uint32_t number = 0; number < tokens; ++number) {
    set.insert(job.problem, job.stages, number,
               [](const core::Fault& fault) { core::raise(fault); });
  }
  job.stages.slots = set.distinct_slots(job.problem.tokens);
  rotate(job);
}

void write_tables(const core::Job& job, const core::TableOutput& output) {
  const core::Problem& problem = job.problem;
  const uint32_t tokens = check_indices(job);
  constexpr double kBytesAsSlowAsASine = 256;
  const double cost = kBytesAsSlowAsASine * tokens * problem.window.pairs;
  for_ranges(job.parallel_for, tokens, cost, [&](int64_t begin, int64_t end) {
    for (auto number = static_cast<uint32_t>(begin); number < end; ++number) {
      const core::Place place = core::locate(problem, nullptr, number, [](const core::Fault&) {});
      for (uint32_t pair = 0; pair < problem.window.pairs; ++pair) {
        core::write_table_entry(problem, job.frequencies, output, place, pair);
      }
    }
  });
}

void norm_backward(const core::Job& job, const core::NormBackward& backward) {
  if (job.problem.dtype == ROPEKIT_FLOAT64) return norm_backward_in<double>(job, backward);
  norm_backward_in<float>(job, backward);
}

}  // namespace ropekit::cpu
