// Rope.tables on a GPU: threadIdx.x is a pair, and threadIdx.y a token.
#pragma once

#include "core/pairs.hpp"
#include "cuda/seat.hpp"

namespace ropekit::cuda {

struct TableParameters : Parameters {
  core::TableOutput output;
};

struct TableKernel {
  using Parameters = TableParameters;
  static constexpr uint32_t kMostThreads = core::kMaxPairs;
  static constexpr uint32_t kLeastBlocks = 1;

  struct Registers {};

  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& call, Block& block) {
    block.last_phase([&](const Where& where, Registers&) {
      block.wait_for_earlier_kernels();
      const uint32_t number = where.block.x * where.block_size.y + where.thread.y;
      if (number >= call.problem.tokens.count) return;
      const core::Place place = core::find_position(
          call.problem, number, [&](const core::Fault& fault) { call.faults->record(fault); });
      core::write_table_entry(call.problem, call.frequencies, call.output, place, where.thread.x);
    });
  }
};

}  // namespace ropekit::cuda
