// How a kernel reports bad indices. Its hot path only decides what to do with a token. If anything
// is wrong, one thread repeats the lookup afterwards, and records what it finds.
#pragma once

#include "core/tokens.hpp"
#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

template <class Path, class Call>
ROPEKIT_INLINE void report_token(const Call& call, core::Token token) {
  core::Fault fault;
  core::lookup<Path>(call.problem).locate(token, [&](const core::Fault& found) { fault = found; });
  if (fault.kind != core::Fault::Kind::none) call.faults->record(fault);
}

// The first row of each block along x checks a share of cu_seqlens.
template <class Path, class Call>
ROPEKIT_INLINE void check_cu_seqlens(const Call& call, const ThreadContext& context) {
  if (!core::unlikely(Path::uses(call.problem, kCuSeqlens)) ||
      (context.thread.y | context.block.y) != 0)
    return;
  const uint32_t threads = context.block_size.x * context.block_size.z;
  ROPEKIT_NO_UNROLL
  for (uint64_t index = uint64_t{context.block.x} * threads +
                        context.thread.z * context.block_size.x + context.thread.x;
       index <= call.problem.positions.sequence_count;
       index += uint64_t{threads} * context.grid_size.x) {
    core::lookup<Path>(call.problem)
        .check_boundary(static_cast<uint32_t>(index),
                        [&](const core::Fault& fault) { call.faults->record(fault); });
  }
}

}  // namespace ropekit::gpu
