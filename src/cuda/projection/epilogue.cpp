#include "cuda/projection/epilogue.hpp"

#include "core/tensors.hpp"

namespace ropekit::gpu {
namespace {

epilogue::Parameter parameter_of(const core::SharedValues& values, int64_t first_head = 0) {
  if (values.data == nullptr) return {};
  return {values.data + first_head * values.head, values.dtype == ROPEKIT_FLOAT32,
          static_cast<uint32_t>(values.head / core::element_bytes(values.dtype))};
}

epilogue::Norm norm_of(const core::Problem& problem, const core::Norm& norm) {
  if (norm.over == core::NormOver::nothing) return {};
  return {problem.uses(core::kLayerNorm) ? epilogue::NormKind::layer : epilogue::NormKind::rms,
          static_cast<float>(norm.eps), static_cast<float>(norm.weight_offset),
          parameter_of(norm.weight), parameter_of(norm.bias)};
}

// A result's two token dimensions are addressed as a cache's pages and rows are.
epilogue::Output output_of(const core::Problem& problem, uint32_t index) {
  const bool by_slot = index != core::kQ && problem.uses(core::kStore);
  const core::Output& output =
      problem.operands[index].outputs[by_slot ? core::kCache : core::kResult];
  const core::View& rows = output.rows;
  return {.data = rows.data,
          .format =
              core::with_storage_type(rows.dtype, []<class T>(T) { return device::kFormatOf<T>; }),
          .by_slot = by_slot,
          .page_size = by_slot ? problem.slots.page_size : problem.tokens.inner,
          .page_stride = rows.outer,
          .row_stride = rows.inner,
          .head_stride = rows.head,
          .scale = static_cast<float>(output.scale),
          .scales = parameter_of(output.scales)};
}

epilogue::Window window_of(const core::Job& job) {
  const core::Problem& problem = job.problem;
  epilogue::Window window{.pairing = core::input_pairing<core::AnyPath>(problem),
                          .start = problem.operands[core::kQ].window_start,
                          .pairs = problem.window.pairs,
                          .axis_count = problem.uses(core::kAxes)
                                            ? static_cast<uint32_t>(problem.positions.axis_count)
                                            : 1,
                          .amplitude = static_cast<float>(problem.amplitude.cos)};
  for (uint32_t pair = 0; pair < window.pairs; ++pair)
    window.set(pair, job.frequencies.axis_of(pair), job.frequencies.words[pair]);
  return window;
}

}  // namespace

ProjectionArgs ProjectionArgs::of(const core::Job& job, const core::Projection& projection,
                                  FaultRecord* faults) {
  const core::Problem& problem = job.problem;
  ProjectionArgs args{.problem = {problem, problem.positions, problem.slots}, .faults = faults};
  epilogue::Arguments& arguments = args.arguments;
  int64_t first_head = 0;
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    const core::Operand& operand = problem.operands[index];
    arguments.operands[index] = {operand.heads, parameter_of(projection.bias, first_head),
                                 norm_of(problem, operand.norm), output_of(problem, index)};
    first_head += operand.heads;
  }
  arguments.window = window_of(job);
  return args;
}

}  // namespace ropekit::gpu
