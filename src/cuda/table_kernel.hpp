// Rope.tables on a GPU: threadIdx.x is a pair, and threadIdx.y a token.
#pragma once

#include "core/angles.hpp"
#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

struct TableKernel {
  struct Call {
    core::Problem problem;
    FaultRecord* faults;
    core::TableOutput output;
    core::EncodedFrequencies<core::kMaxPairs> frequencies;
  };
  static constexpr uint32_t kMaxThreads = core::kMaxPairs;
  static constexpr uint32_t kMinBlocks = 1;

  struct State {};

  template <class Block>
  ROPEKIT_INLINE static void run(const Call& call, Block& block) {
    block.each_thread([&](const ThreadContext& context, State&) {
      block.wait_for_earlier_kernels();
      const uint32_t number = context.block.x * context.block_size.y + context.thread.y;
      if (number >= call.problem.tokens.count) return;
      const core::TokenInfo info =
          core::lookup(call.problem)
              .locate(call.problem.tokens.at(number),
                      [&](const core::Fault& fault) { call.faults->record(fault); });
      core::write_table_entry(call.problem, call.frequencies, call.output, info, context.thread.x);
    });
  }
};

}  // namespace ropekit::gpu
