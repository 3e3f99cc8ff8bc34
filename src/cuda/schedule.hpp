// Which kernels a Job runs. `Queue` is a CUDA stream in the library, and the host in the tests: it
// has traits(), faults(), fill_bytes() and launch<Kernel>(shape, call).
#pragma once

#include "core/error.hpp"
#include "cuda/families.hpp"
#include "cuda/parameter_grad_kernel.hpp"
#include "cuda/slot_set_kernel.hpp"
#include "cuda/table_kernel.hpp"

namespace ropekit::gpu {

// These return the name of the family that ran, for the tests, or null if none did.
template <class... Families, class Queue>
const char* launch_first_of(const core::Job& job, const Plan& plan,
                            const core::NormBackward* backward, Queue& queue) {
  const char* family = nullptr;
  const bool ran =
      ((family = Families::kName, try_launch<Families>(job, plan, backward, queue)) || ...);
  return ran ? family : nullptr;
}

inline const char* require_kernel(const char* family, const Plan& plan) {
  if (family == nullptr)
    core::fail(ROPEKIT_INTERNAL_ERROR, "no kernel allows the features ", plan.features);
  return family;
}

template <class Queue>
const char* schedule_rotation(const core::Job& job, const DeviceTraits& device, Queue& queue) {
  if (!has_work(job.problem)) return nullptr;
  if (const std::optional<Plan> plan = plan_decode(job.problem, device)) {
    const char* family =
        launch_first_of<PlainDecode, StoreDecode, NormDecode, SequenceDecode, Float32WeightDecode,
                        TablesDecode, AxesDecode, SegmentDecode, LayerNormDecode,
                        WeightPerHeadDecode, NormAfterDecode, LatentDecode, QuantizedDecode,
                        CombinedDecode, ExtendedDecode, TablesPerHeadDecode>(job, *plan, nullptr,
                                                                             queue);
    if (family != nullptr) return family;
  }
  if (const std::optional<Plan> plan = plan_tables_per_head(job.problem)) {
    if (const char* family = launch_first_of<TablesPerHead>(job, *plan, nullptr, queue))
      return family;
  }
  const Plan plan = plan_throughput(job.problem, device);
  return require_kernel(
      launch_first_of<Plain, Shift, Fused, LayerNorm, NormAfter, Segment, Latent, Quantized,
                      Extended, GeneralPlain, General>(job, plan, nullptr, queue),
      plan);
}

// First finds the repeats among the slots, in `workspace`.
template <class Queue>
const char* schedule_shift(core::Job& job, void* workspace, Queue& queue) {
  const uint32_t count = job.problem.tokens.count;
  const core::SlotSet set(static_cast<uint64_t*>(workspace), count);
  queue.fill_bytes(workspace, 0xff, core::SlotSet::bytes_for(count));
  constexpr uint32_t kThreads = SlotSetKernel::kMaxThreads;
  queue.template launch<SlotSetKernel>({{core::ceil_div(count, kThreads)}, {kThreads}},
                                       {job.problem, set, queue.faults()});
  job.problem.slots.given = set.distinct_slots(job.problem.tokens);
  return schedule_rotation(job, queue.traits(), queue);
}

template <class Queue>
void schedule_tables(const core::Job& job, const core::TableOutput& output, Queue& queue) {
  const core::Problem& problem = job.problem;
  if (problem.tokens.count == 0 || problem.window.pairs == 0) return;
  const Dim3 block{problem.window.pairs, TableKernel::kMaxThreads / problem.window.pairs};
  queue.template launch<TableKernel>({{core::ceil_div(problem.tokens.count, block.y)}, block},
                                     {problem, queue.faults(), output, job.frequencies});
}

template <class Real, class Queue>
void schedule_parameter_grads(const core::NormBackward& backward, Queue& queue) {
  using Kernel = ParameterGradKernel<Real>;
  int64_t elements = 0;
  uint32_t terms = 1;
  uint32_t parameters = 0;
  for (uint32_t index = 0; index < core::kParameterCount; ++index) {
    const core::ParameterGrad& parameter = backward.parameters[index];
    if (parameter.count == 0) continue;
    elements = std::max(elements, parameter.count);
    terms = std::max(terms, backward.workspace.rows * parameter.summed_heads);
    parameters = index + 1;
  }
  if (elements == 0) return;
  const auto blocks = static_cast<uint32_t>(core::ceil_div<int64_t>(elements, Kernel::kColumns));
  const uint32_t lanes =
      std::min(Kernel::kMaxLanes,
               Kernel::kFanIn * core::ceil_div(terms, Kernel::kFanIn * Kernel::kLoadsInFlight));
  const uint32_t shared_bytes = Kernel::kColumns * lanes * sizeof(Real);
  queue.template launch<Kernel>({{blocks, parameters}, {Kernel::kColumns, lanes}, shared_bytes},
                                backward);
}

template <class Queue>
const char* schedule_norm_backward(const core::Job& job, core::NormBackward backward,
                                   Queue& queue) {
  const char* family = nullptr;
  if (has_work(job.problem)) {
    const Plan plan = plan_backward(job.problem, backward, queue.traits());
    backward.workspace.rows =
        plan.tiling.row_blocks_along_x.quotient(plan.shape.grid.x) * plan.shape.block.z;
    family = require_kernel(
        launch_first_of<FusedBackward, GeneralBackward>(job, plan, &backward, queue), plan);
  }
  job.problem.dtype == ROPEKIT_FLOAT64 ? schedule_parameter_grads<double>(backward, queue)
                                       : schedule_parameter_grads<float>(backward, queue);
  return family;
}

}  // namespace ropekit::gpu
