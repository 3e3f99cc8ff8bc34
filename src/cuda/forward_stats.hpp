// The statistics of a forward kernel's norm groups: LayerNorm's mean, and then the sum of squares.
#pragma once

#include "cuda/group_sums.hpp"
#include "cuda/pipeline.hpp"

namespace ropekit::gpu {

// What both forward kernels keep in each thread.
template <class T, int kWidth, int kHeads, class Path>
struct ForwardState {
  ThreadWork work;
  FragmentAddress<T, kWidth, Path> result;
  core::RawIndex slot;
  device::Fragment<T, kWidth> data[kHeads];
  device::Real<T> sums[kHeads];  // over each head's norm group
  device::Real<T> squares[kHeads];

  template <class Pipeline>
  [[nodiscard]] ROPEKIT_INLINE auto stats(const Pipeline& pipeline, int head) const {
    const auto group = pipeline.group();
    return typename Pipeline::Stats{pipeline.uses(kLayerNorm) ? group.mean(sums[head]) : 0,
                                    group.inverse_rms(squares[head])};
  }
};

// rotations_of(context, state, head) gives that head's rotation_of, for a norm that follows them.
// With kIsZeroFilled, absent heads hold zeros and need no branch.
template <class T, int kWidth, int kHeads, bool kIsZeroFilled, class Path, class Call, class Block,
          class RotationsOf>
ROPEKIT_INLINE void sum_norm_groups(const Call& call, Block& block, const NormPasses<Path>& visit,
                                    const RotationsOf& rotations_of) {
  using Pipe = Pipeline<T, kWidth, Path>;
  const auto pass = [&](uint32_t first_slot, const auto& select, const auto& term) {
    block.each_thread([&](const ThreadContext& context, auto& state) {
      const Pipe pipeline(call.problem, state.work);
      ROPEKIT_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        const bool counts =
            head < state.work.heads && (!Path::allows(kPartialNorm) || pipeline.normalizes());
        typename Pipe::Real sum = 0;
        if (kIsZeroFilled || counts) {
          typename Pipe::Values values;
          state.data[head].unpack(values);
          pipeline.to_norm_input(rotations_of(context, state, head), values);
          sum = term(pipeline, values, state, head);
        }
        if (kIsZeroFilled && Path::allows(kLayerNorm | kNormAfter | kPartialNorm) && !counts)
          sum = 0;
        select(state)[head] = visit.starts_pass() ? sum : select(state)[head] + sum;
      }
    });
    if (visit.ends_pass()) sum_over_group<kHeads, true, Path>(call, block, first_slot, select);
  };

  if (Path::uses(call.problem, kLayerNorm) && visit.does(visit.kMean)) {
    pass(
        call.tiling.heads_per_thread, [](auto& state) { return state.sums; },
        [](const Pipe& pipeline, auto& values, auto&, int) { return pipeline.sum(values); });
  }
  if (visit.does(visit.kSums)) {
    pass(
        0, [](auto& state) { return state.squares; },
        [](const Pipe& pipeline, auto& values, auto& state, int head) {
          return pipeline.sum_of_squares(
              values, pipeline.uses(kLayerNorm) ? pipeline.group().mean(state.sums[head]) : 0);
        });
  }
}

}  // namespace ropekit::gpu
