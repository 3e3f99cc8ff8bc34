// The first launch of a shift: each thread enters one token's slot in a core::SlotSet.
#pragma once

#include "core/slot_set.hpp"
#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

struct SlotSetKernel {
  struct Call {
    core::Problem problem;
    core::SlotSet set;
    FaultRecord* faults;
  };
  static constexpr uint32_t kMaxThreads = 256;
  static constexpr uint32_t kMinBlocks = 1;

  struct State {};

  template <class Block>
  ROPEKIT_INLINE static void run(const Call& call, Block& block) {
    block.each_thread([&](const ThreadContext& context, State&) {
      block.wait_for_earlier_kernels();
      const uint32_t number = context.block.x * kMaxThreads + context.thread.x;
      if (number >= call.problem.tokens.count) return;
      call.set.insert(call.problem, number,
                      [&](const core::Fault& fault) { call.faults->record(fault); });
    });
  }
};

}  // namespace ropekit::gpu
