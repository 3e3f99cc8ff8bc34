// The second launch of a backward pass: it adds up the workspace into the gradients of the norm's
// weights and biases, in a fixed order.
#pragma once

#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

// blockIdx.y is the parameter. A block owns one memory sector's worth of its elements, and its
// threads along y divide the rows and heads.
template <class Real>
struct ParameterGradKernel {
  using Call = core::NormBackward;  // workspace.rows counts only the rows that were written
  static constexpr uint32_t kColumns = 8;
  static constexpr uint32_t kFanIn = 16;  // the block's height is a multiple of it
  static constexpr uint32_t kMaxLanes = 128;
  static constexpr uint32_t kMaxThreads = kColumns * kMaxLanes;
  static constexpr uint32_t kMinBlocks = 1;
  static constexpr uint32_t kLoadsInFlight = 16;

  struct State {};

  template <class Block>
  ROPEKIT_INLINE static void run(const Call& call, Block& block) {
    const core::ParameterGrad& parameter = call.parameters[block.index().y];
    const int64_t first = int64_t{block.index().x} * kColumns;
    if (first >= parameter.count) return;
    const uint32_t groups = block.size().y / kFanIn;
    const auto partial = [](const ThreadContext& context, uint32_t lane) -> Real& {
      return context.shared_at<Real>(0)[lane * kColumns + context.thread.x];
    };
    const auto gather = [&](const ThreadContext& context, uint32_t count, uint32_t stride) {
      Real sum = 0;
      for (uint32_t i = 0; i < count; ++i) sum += partial(context, context.thread.y + i * stride);
      return sum;
    };

    block.each_thread([&](const ThreadContext& context, State&) {
      const int64_t element = first + context.thread.x;
      const int64_t column = parameter.column_of(element);
      block.wait_for_earlier_kernels();
      partial(context, context.thread.y) =
          element < parameter.count ? sum_terms(call.workspace, parameter, column, context) : 0;
    });
    block.sync();
    block.each_thread([&](const ThreadContext& context, State&) {
      if (context.thread.y >= groups) return;
      partial(context, context.thread.y) = gather(context, kFanIn, groups);
    });
    block.sync();
    block.each_thread([&](const ThreadContext& context, State&) {
      const int64_t element = first + context.thread.x;
      if (context.thread.y == 0 && element < parameter.count)
        parameter.write(element, gather(context, groups, 1));
    });
  }

 private:
  ROPEKIT_INLINE static Real sum_terms(const core::GradWorkspace& workspace,
                                       const core::ParameterGrad& parameter, int64_t column,
                                       const ThreadContext& context) {
    const Real* first_term = static_cast<const Real*>(workspace.data) + column;
    const core::Divider& heads = parameter.by_summed_heads;
    const uint32_t terms = workspace.rows * parameter.summed_heads;
    const uint32_t lanes = context.block_size.y;
    Real sum = 0;
    for (uint32_t first = context.thread.y; first < terms; first += lanes * kLoadsInFlight) {
      Real values[kLoadsInFlight];
      ROPEKIT_UNROLL
      for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t term = first + i * lanes;
        values[i] = term < terms ? first_term[heads.quotient(term) * workspace.columns +
                                              int64_t{heads.remainder(term)} * parameter.head_size]
                                 : 0;
      }
      ROPEKIT_UNROLL
      for (const Real value : values) sum += value;
    }
    return sum;
  }
};

}  // namespace ropekit::gpu
