// Adds up the threads' terms of each norm group: by shuffles along a row, and then, with kRowSums,
// through shared memory across the rows.
#pragma once

#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

// One token's sums in shared memory, one for each of the block's rows.
template <class Real>
class RowSums {
 public:
  ROPEKIT_INLINE RowSums(const Tiling& tiling, const ThreadContext& context, uint32_t slot)
      : rows_(context.shared_at<Real>(tiling.sums_offset) +
              (slot * context.block_size.z + context.thread.z) *
                  row_sum_pitch(context.block_size.y)) {}

  ROPEKIT_INLINE void post(uint32_t row, Real sum) const { rows_[row] = sum; }

  // kTreeRows at a time as a tree, which is also the order in which shuffles would add them. With
  // `in_pairs` the trees are twice as large, to match rows whose threads have added two heads.
  [[nodiscard]] ROPEKIT_INLINE Real total(uint32_t first, uint32_t count, bool in_pairs) const {
    Real sum = 0;
    Real pending = 0;
    ROPEKIT_NO_UNROLL
    for (uint32_t row = 0; row < count; row += kTreeRows) {
      const auto left = static_cast<int32_t>(count - row);
      const Real* terms = rows_ + first + row;
      // Loads with no condition are in flight together. The pitch leaves room for them.
      pending += device::tree_sum<kTreeRows>([&](int i) {
        const Real term = core::opaque(terms[i]);
        return i < left ? term : 0;
      });
      if (in_pairs && row % (2 * kTreeRows) == 0 && left > kTreeRows) continue;
      sum += pending;
      pending = 0;
    }
    return sum;
  }

 private:
  Real* rows_;
};

// Replaces the kCount values at select(state) by their totals over the norm group. They belong to
// the thread's heads if kAreHeads, and are otherwise different sums of one head. A second use
// before the next barrier needs another `first_slot`.
template <int kCount, bool kAreHeads, class Path, class Call, class Block, class Select>
ROPEKIT_INLINE void sum_over_group(const Call& call, Block& block, uint32_t first_slot,
                                   const Select& select) {
  const Tiling& tiling = call.tiling;
  block.template sum_across_lanes<kCount>(tiling.sum_lanes, select);
  if (!Path::uses(call.problem, kRowSums)) return;

  const auto spans_heads = [&](const ThreadWork& work) {
    return call.problem.operands[work.operand].norm.over == core::NormOver::heads;
  };
  const auto count_for = [&](const ThreadWork& work) -> uint32_t {
    if (!kAreHeads || kCount == 1) return kCount;
    return spans_heads(work) ? 1 : tiling.heads_per_thread;
  };
  block.each_thread([&](const ThreadContext& context, auto& state) {
    auto* sums = select(state);
    using Real = std::remove_pointer_t<decltype(sums)>;
    if (context.thread.x != 0) return;
    if (kAreHeads && spans_heads(state.work))
      sums[0] = device::tree_sum<kCount>([&](int head) { return sums[head]; });
    ROPEKIT_UNROLL
    for (uint32_t i = 0; i < kCount; ++i) {
      if (i < count_for(state.work))
        RowSums<Real>(tiling, context, first_slot + i).post(context.thread.y, sums[i]);
    }
  });
  block.sync();
  block.each_thread([&](const ThreadContext& context, auto& state) {
    auto* sums = select(state);
    using Real = std::remove_pointer_t<decltype(sums)>;
    const ThreadWork& work = state.work;
    uint32_t rows = tiling.group_rows[work.operand];
    uint32_t first = context.thread.y - (spans_heads(work) ? work.row : work.segment);
    if (Path::uses(call.problem, kMultiPassNorm)) {
      rows = rows > 0 ? context.block_size.y : 0;
      first = 0;
    } else if (work.heads <= 0) {
      return;
    }
    const bool in_pairs = kAreHeads && Path::allows(kUnsharedRotations) && spans_heads(work) &&
                          tiling.heads_per_thread == 1;
    ROPEKIT_UNROLL
    for (uint32_t i = 0; i < kCount; ++i) {
      const bool is_absent =
          kAreHeads && !Path::allows(kMultiPassNorm) && static_cast<int32_t>(i) >= work.heads;
      sums[i] = i == 0 || (i < count_for(work) && !is_absent)
                    ? RowSums<Real>(tiling, context, first_slot + i).total(first, rows, in_pairs)
                    : sums[0];
    }
  });
}

}  // namespace ropekit::gpu
