// From a plan's run-time choices to the template arguments of one family's kernel.
#pragma once

#include "cuda/backward_kernel.hpp"
#include "cuda/decode_kernel.hpp"
#include "cuda/families.hpp"
#include "cuda/throughput_kernel.hpp"

namespace ropekit::gpu {

inline constexpr core::Features kInterleaved = kReadsInterleaved | kWritesInterleaved;

// Calls body(Path{}) for each FastPath that a family has for the data type T.
template <class TheFamily, class T, class Body>
void for_each_path(const Body& body) {
  constexpr core::Features kAllowed = TheFamily::kAllowed;
  if constexpr ((kAllowed & kGenericLayout) != 0) {
    body(core::FastPath<kAllowed, TheFamily::kRequired>{});
  } else {
    // Rounding as a model does needs its tables, and the other features need frequencies.
    constexpr core::Features kOnlyWithTables = kAdjointTables | kModelRounding;
    constexpr core::Features kOnlyWithoutTables = kAxes | kMaxLength;
    constexpr core::Features kRequired = TheFamily::kRequired | (sizeof(T) > 2 ? kWideResults : 0);
    const auto with_pairings =
        [&]<core::Features kMay, core::Features kMust>(core::FastPath<kMay, kMust>) {
          body(core::FastPath<kMay, kMust>{});
          body(core::FastPath<kMay | kInterleaved, kMust | kInterleaved>{});
        };
    if constexpr ((kRequired & kTables) == 0)
      with_pairings(
          core::FastPath<(kAllowed & ~(kTables | kOnlyWithTables)) | kRequired, kRequired>{});
    if constexpr ((kAllowed & kTables) != 0)
      with_pairings(core::FastPath<(kAllowed & ~kOnlyWithoutTables) | kRequired | kTables,
                                   kRequired | kTables>{});
  }
}

template <class TheFamily, class Queue>
bool try_launch(const core::Job& job, const Plan& plan, const core::NormBackward* backward,
                Queue& queue) {
  bool launched = false;
  if ((plan.features & ~(TheFamily::kAllowed | kInterleaved | kWideResults)) != 0) return false;
  const auto launch = [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    if constexpr ((TheFamily::kFormats & vec_format(sizeof(T), kWidth)) != 0) {
      if (plan.width != kWidth) return;
      for_each_path<TheFamily, T>([&]<class Path>(Path) {
        if (!Path::matches(plan.features)) return;
        if constexpr (TheFamily::kSchedule == Schedule::backward) {
          typename BackwardKernel<T, kWidth, Path>::Call call;
          call.fill(job, plan, queue.faults(), *backward);
          queue.template launch<BackwardKernel<T, kWidth, Path>>(plan.shape, call);
        } else {
          using Kernel =
              std::conditional_t<TheFamily::kSchedule == Schedule::decode,
                                 DecodeKernel<T, kWidth, Path>, ThroughputKernel<T, kWidth, Path>>;
          typename Kernel::Call call;
          call.fill(job, plan, queue.faults());
          queue.template launch<Kernel>(plan.shape, call);
        }
        launched = true;
      });
    }
  };
  core::with_storage_type(job.problem.dtype, [&](auto type) {
    launch(type, std::integral_constant<int, 8>{});
    launch(type, std::integral_constant<int, 4>{});
    launch(type, std::integral_constant<int, 2>{});
    launch(type, std::integral_constant<int, 1>{});
  });
  return launched;
}

}  // namespace ropekit::gpu

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define ROPEKIT_INSTANTIATE(TheFamily, Queue)                                                   \
  template bool ropekit::gpu::try_launch<ropekit::gpu::TheFamily>(                              \
      const ropekit::core::Job&, const ropekit::gpu::Plan&, const ropekit::core::NormBackward*, \
      Queue&)
// NOLINTEND(bugprone-macro-parentheses)
