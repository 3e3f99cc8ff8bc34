// Which kernels a Job runs, and with what. `Queue` is a CUDA stream in the library, and the host in
// the tests: it has traits(), faults() and launch<Kernel>(shape, parameters).
#pragma once

#include <algorithm>

#include "cuda/backward_kernels.hpp"
#include "cuda/decode_kernel.hpp"
#include "cuda/rotate_kernel.hpp"
#include "cuda/slot_set_kernel.hpp"
#include "cuda/table_kernel.hpp"

namespace ropekit::cuda {

inline bool has_data(const core::Problem& problem) {
  return problem.tokens.count > 0 &&
         std::any_of(problem.operands, problem.operands + core::kOperandCount,
                     [](const core::Operand& operand) { return operand.heads > 0; });
}

inline void fill(Parameters& call, const core::Job& job, const Tiling& tiling,
                 FaultRecord* faults) {
  call.tiling = tiling;
  call.problem = job.problem;
  call.faults = faults;
  call.stages = job.stages;
  call.frequencies = job.frequencies;
}

template <class T, int kPacketWidth, class CallKind>
struct Variant {
  using Type = T;
  using Kind = CallKind;
  static constexpr int kWidth = kPacketWidth;
};

// Calls body(Kind) with the UsualCall that has the problem's pairing and source of angles.
template <bool kFused, class Body>
void with_usual_kind(const core::Problem& problem, const Body& body) {
  using core::Source;
  const auto with_source = [&]<bool kInterleaved>(std::bool_constant<kInterleaved>) {
    problem.source == Source::frequencies
        ? body(UsualCall<kFused, kInterleaved, Source::frequencies>{})
        : body(UsualCall<kFused, kInterleaved, Source::cos_sin>{});
  };
  problem.window.reads_adjacent ? with_source(std::true_type{}) : with_source(std::false_type{});
}

// Calls launch(Variant) with the most special variant that is compiled and that suits the call.
template <class T, int kWidth, bool kFused, bool kMayBeUsual, class Launch>
void choose_kind(const Parameters& call, const Launch& launch) {
  bool is_usual = false;
  if constexpr (kMayBeUsual) {
    with_usual_kind<kFused>(call.problem, [&]<class Kind>(Kind) {
      is_usual = suits<T, Kind>(call);
      if (is_usual) launch(Variant<T, kWidth, Kind>{});
    });
  }
  if (!is_usual) launch(Variant<T, kWidth, AnyCall<kFused>>{});
}

template <bool kFused, class Launch>
void choose_variant(const Parameters& call, int width, bool may_be_usual, const Launch& launch) {
  core::with_data_type(call.problem.dtype, [&]<class T>(T) {
    constexpr int kWidest = kWidestAccess / sizeof(T);
    if (width == kWidest) {
      if (!may_be_usual) return choose_kind<T, kWidest, kFused, false>(call, launch);
      return choose_kind<T, kWidest, kFused, sizeof(T) <= 4>(call, launch);
    }
    // Half of a head of 72, 88 or 104 channels is no multiple of 16 bytes.
    if constexpr (sizeof(T) == 2) {
      if (width == 4) return choose_kind<T, 4, kFused, !kFused>(call, launch);
    }
    choose_kind<T, 1, kFused, false>(call, launch);
  });
}

template <bool kFused, class Queue>
void schedule_decode(const core::Job& job, const DecodePlan& plan, Queue& queue) {
  const core::Problem& problem = job.problem;
  DecodeParameters call;
  call.call = plan.call;
  call.faults = queue.faults();
  std::ranges::copy(job.stages.caches, call.caches);
  if (problem.source == core::Source::frequencies) {
    std::copy_n(job.frequencies.rates, problem.window.pairs, call.rates);
  }
  with_usual_kind<kFused>(problem, [&]<class Kind>(Kind) {
    core::with_data_type(problem.dtype, [&]<class T>(T) {
      if constexpr (sizeof(T) <= 4) queue.template launch<DecodeKernel<T, Kind>>(plan.shape, call);
    });
  });
}

template <bool kFused, class Queue>
void schedule_rotation(const core::Job& job, Queue& queue) {
  if (!has_data(job.problem)) return;
  if (const auto decode = plan_decode(job, queue.traits())) {
    return schedule_decode<kFused>(job, *decode, queue);
  }
  const Plan plan = plan_rotation(job, queue.traits());
  Parameters call;
  fill(call, job, plan.tiling, queue.faults());
  choose_variant<kFused>(call, plan.width, true, [&]<class V>(V) {
    queue.template launch<RotateKernel<typename V::Type, V::kWidth, typename V::Kind>>(plan.shape,
                                                                                       call);
  });
}

// Replaces the job's slots by those without the repeats, which it leaves in `workspace`.
template <class Queue>
void schedule_distinct_slots(core::Job& job, void* workspace, Queue& queue) {
  const uint32_t count = job.problem.tokens.count;
  const core::SlotSet set(static_cast<uint64_t*>(workspace), count);
  queue.fill_bytes(workspace, 0xff, core::SlotSet::words_for(count) * sizeof(uint64_t));
  constexpr uint32_t kThreads = SlotSetKernel::kMostThreads;
  queue.template launch<SlotSetKernel>({{core::ceil_div(count, kThreads)}, {kThreads}},
                                       {job.problem, job.stages, set, queue.faults()});
  job.stages.slots = set.distinct_slots(job.problem.tokens);
}

template <class Queue>
void schedule_tables(const core::Job& job, const core::TableOutput& output, Queue& queue) {
  const core::Problem& problem = job.problem;
  if (problem.tokens.count == 0) return;
  TableParameters call;
  fill(call, job, {}, queue.faults());
  call.output = output;
  const Dim3 block{problem.window.pairs, TableKernel::kMostThreads / problem.window.pairs};
  queue.template launch<TableKernel>({{core::ceil_div(problem.tokens.count, block.y)}, block},
                                     call);
}

template <class Real, class Queue>
void schedule_weight_sum(const core::Job& job, const core::NormBackward& backward, Queue& queue) {
  using Kernel = WeightSumKernel<Real>;
  WeightSumParameters call{.backward = backward};
  int64_t most_weights = 0;
  for (const uint32_t index : {core::kQ, core::kK}) {
    const core::Operand& operand = job.problem.operands[index];
    const bool per_head = job.stages.norms[index].weight_per_head;
    const int64_t weights = backward.operands[index].grad_count;
    call.operands[index] = {operand.head_size, per_head ? 1 : operand.heads, weights};
    most_weights = std::max(most_weights, weights);
  }
  if (most_weights == 0) return;
  const auto blocks =
      static_cast<uint32_t>(core::ceil_div<int64_t>(most_weights, Kernel::kColumns));
  queue.template launch<Kernel>(
      {{blocks, 2}, {Kernel::kColumns, Kernel::kLanes}, Kernel::kMostThreads * sizeof(Real)}, call);
}

template <class Queue>
void schedule_norm_backward(const core::Job& job, core::NormBackward backward, Queue& queue) {
  if (has_data(job.problem)) {
    const Plan plan = plan_norm_backward(job, backward, queue.traits());
    backward.workspace_rows = plan.shape.grid.x * plan.shape.block.z;
    BackwardParameters call;
    fill(call, job, plan.tiling, queue.faults());
    call.backward = backward;
    const bool narrow = has_narrow_strides(backward.operands[core::kQ].input) &&
                        has_narrow_strides(backward.operands[core::kK].input);
    choose_variant<true>(call, plan.width, narrow, [&]<class V>(V) {
      queue.template launch<NormBackwardKernel<typename V::Type, V::kWidth, typename V::Kind>>(
          plan.shape, call);
    });
  }
  if (job.problem.dtype == ROPEKIT_FLOAT64) {
    return schedule_weight_sum<double>(job, backward, queue);
  }
  schedule_weight_sum<float>(job, backward, queue);
}

}  // namespace ropekit::cuda
