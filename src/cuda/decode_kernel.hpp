// The schedule for a decode step: a call too small to fill the GPU, and so bound by latency. Code
// and parameters come from cold caches, so every instruction that a thread runs counts, and so does
// every trip to memory. The order is: every address, every load, the arithmetic, and what is rare
// last, since the compiler lays code out in source order.
#pragma once

#include "cuda/faults.hpp"
#include "cuda/forward_stats.hpp"
#include "cuda/rotations.hpp"

namespace ropekit::gpu {

template <class T, int kWidth, class Path>
struct DecodeKernel {
  using Call = KernelArgs<Path, kDecodeMaxPairs>;
  static constexpr int kHeads = kDecodeHeads;
  static constexpr uint32_t kMaxThreads = kDecodeThreads;
  static constexpr uint32_t kMinBlocks = Path::allows(kTablesPerHead) ? 2 : 1;  // for large calls

  using Pipe = Pipeline<T, kWidth, Path>;
  static constexpr int kWeightHeads = Path::allows(kWeightPerHead) ? kHeads : 1;

  struct State : ForwardState<T, kWidth, kHeads> {
    core::TokenAction action;
    RegisterRotations<T, kWidth, kHeads, Path> rotations;
    typename Pipe::Parameter weights[kWeightHeads];
    typename Pipe::Parameter biases[kWeightHeads];
    typename Pipe::ScaleParameter scales[core::kOutputCount][kHeads];
  };

  template <class Block>
  ROPEKIT_INLINE static void run(const Call& call, Block& block) {
    block.each_thread(
        [&](const ThreadContext& context, State& state) { start(call, block, context, state); });
    if (Path::uses(call.problem, kNorm)) {
      sum_norm_groups<T, kWidth, kHeads, true>(
          call, block, NormPasses<Path>(call.problem, call.tiling),
          [](const ThreadContext&, const State& state, int head) {
            return state.rotations.of_head(head);
          });
    }
    block.each_thread([&](const ThreadContext& context, State& state) {
      if (state.work.heads > 0) finish(call, context, state);
      check_cu_seqlens<Path>(call, context);
    });
  }

 private:
  using Action = core::TokenAction;

  ROPEKIT_INLINE static core::Token token_of(const Call& call, const ThreadContext& context) {
    if (!Path::allows(kTablesPerHead))
      return {Path::allows(kOuterTokens) ? context.block.z : 0, context.block.x};
    return call.problem.tokens.at(call.tiling.row_blocks_along_x.quotient(context.block.x));
  }

  template <class Block>
  ROPEKIT_INLINE static void start(const Call& call, const Block& block,
                                   const ThreadContext& context, State& state) {
    const core::Token token = token_of(call, context);
    const uint32_t row_block =
        Path::allows(kTablesPerHead) ? row_block_of(call.tiling, context) : context.block.y;
    state.rotations.load_frequencies(call, context.thread.x);
    const ThreadWork& work = state.work =
        find_work<kWidth, Path>(call.problem, call.tiling, kHeads, context.thread.x,
                                row_block * context.block_size.y + context.thread.y);
    const Pipe pipeline(call.problem, work);
    const auto lookup = core::lookup<Path>(call.problem);
    typename Pipe::Address input = pipeline.input(token);
    input.first = core::opaque(input.first);
    state.result = pipeline.output(core::kResult, token);
    state.result.first = core::opaque(state.result.first);

    block.wait_for_earlier_kernels();
    const auto pending = lookup.load(token);
    if (!Path::allows(kCuSeqlens) || pending.info.action == Action::rotate)
      state.rotations.load_axis_positions(call.problem, pending.info);
    if (pipeline.uses(kSlots)) state.slot = call.problem.slots.given.load_index(token);
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head)
      state.data[head] = head < work.heads ? pipeline.load(input, head) : typename Pipe::Data{};
    if (work.heads > 0) load_parameters(pipeline, state);

    const core::TokenInfo info = lookup.resolve(pending);
    state.action = info.action;
    if (!Path::needs(kTables) || (info.action == Action::rotate && work.heads > 0))
      state.rotations.find(call.problem, work, info);
  }

  // A head that is absent takes the parameters of the one before, and needs no branch.
  ROPEKIT_INLINE static void load_parameters(const Pipe& pipeline, State& state) {
    const auto present = [&](int head) { return core::min(head, state.work.heads - 1); };
    if (pipeline.normalizes()) {
      ROPEKIT_UNROLL
      for (int head = 0; head < kWeightHeads; ++head)
        pipeline.load_weights(present(head), state.weights[head]);
      ROPEKIT_UNROLL
      for (int head = 0; head < kWeightHeads; ++head)
        pipeline.load_biases(present(head), state.biases[head]);
    }
    if (!pipeline.uses(kScaleTensors)) return;
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      pipeline.load_scale(core::kResult, present(head), state.scales[core::kResult][head]);
      pipeline.load_scale(core::kCache, present(head), state.scales[core::kCache][head]);
    }
  }

  ROPEKIT_INLINE static void finish(const Call& call, const ThreadContext& context, State& state) {
    const ThreadWork& work = state.work;
    const Pipe pipeline(call.problem, work);
    const auto lookup = core::lookup<Path>(call.problem);
    const core::Token token = token_of(call, context);
    Action action = state.action;
    bool may_have_fault = action != Action::rotate;
    int32_t slot = -1;
    if (pipeline.uses(kSlots)) {
      const int64_t given = call.problem.slots.given.decode(state.slot);
      slot = lookup.resolve_slot(token, given, action);
      may_have_fault = given >= 0 && slot < 0;
    }
    const auto for_heads = [&](const auto& body) {
      ROPEKIT_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        if (head == 0 || head < work.heads) body(head);
      }
    };

    typename Pipe::Values values[kHeads];
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) state.data[head].unpack(values[head]);
    if (pipeline.changes(action)) {
      transform(pipeline, state, values);
      ROPEKIT_UNROLL
      for (int head = 0; head < kHeads; ++head) state.data[head] = Pipe::Data::pack(values[head]);
    }
    if (pipeline.has(core::kResult) && !pipeline.converts(core::kResult)) {
      for_heads([&](int head) {
        pipeline.store(core::kResult, state.result, head, action, state.data[head]);
      });
    }
    if (pipeline.has(core::kCache) && !pipeline.converts(core::kCache) && slot >= 0) {
      const auto cache = pipeline.output(core::kCache, lookup.in_cache(slot));
      for_heads([&](int head) {
        pipeline.store(core::kCache, cache, head, Action::rotate, state.data[head]);
      });
    }

    if (pipeline.uses(kConvertsResult | kConvertsCache)) {
      const auto convert = [&](core::OutputIndex index, core::Token at, bool is_wanted) {
        if (!pipeline.has(index) || !pipeline.converts(index)) return;
        for_heads([&](int head) {
          pipeline.convert_and_store(index, at, head, action, is_wanted, values[head],
                                     &state.scales[index][head], call.faults);
        });
      };
      convert(core::kResult, token, true);
      convert(core::kCache, lookup.in_cache(slot), slot >= 0);
    }
    if (core::unlikely(may_have_fault) && (context.thread.x | context.thread.y) == 0)
      report_token<Path>(call, token);
  }

  ROPEKIT_INLINE static void transform(const Pipe& pipeline, const State& state,
                                       typename Pipe::Values (&values)[kHeads]) {
    const auto normalize = [&] {
      typename Pipe::Values gains;
      ROPEKIT_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        const int own = head < kWeightHeads ? head : 0;
        if (head == own) pipeline.find_gains(head, {}, &state.weights[own], gains);
        pipeline.normalize(head, state.stats(pipeline, head), gains, &state.biases[own],
                           values[head]);
      }
    };
    pipeline.transform(
        normalize, [&](int head) { return state.rotations.of_head(head); }, values);
  }
};

}  // namespace ropekit::gpu
