// The first launch of a shift: each thread enters one token's slot in a core::SlotSet.
#pragma once

#include "core/slot_set.hpp"
#include "cuda/seat.hpp"

namespace ropekit::cuda {

struct SlotSetKernel {
  struct Parameters {
    core::Problem problem;
    core::Stages stages;
    core::SlotSet set;
    FaultRecord* faults;
  };
  static constexpr uint32_t kMostThreads = 256;
  static constexpr uint32_t kLeastBlocks = 1;

  struct Registers {};

  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& call, Block& block) {
    block.last_phase([&](const Where& where, Registers&) {
      block.wait_for_earlier_kernels();
      const uint32_t number = where.block.x * kMostThreads + where.thread.x;
      if (number >= call.problem.tokens.count) return;
      call.set.insert(call.problem, call.stages, number,
                      [&](const core::Fault& fault) { call.faults->record(fault); });
    });
  }
};

}  // namespace ropekit::cuda
