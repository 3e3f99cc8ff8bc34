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
  static constexpr int kHeads = Path::needs(kOneHead) ? 1 : kDecodeHeads;
  static constexpr uint32_t kMaxThreads = kDecodeThreads;
  static constexpr uint32_t kMinBlocks = 1;
  static constexpr bool kIsLatencyBound = true;

  using Pipe = Pipeline<T, kWidth, Path>;
  static constexpr int kWeightHeads = Path::allows(kWeightPerHead) ? kHeads : 1;

  struct State : ForwardState<T, kWidth, kHeads, Path> {
    core::TokenAction action;
    bool may_have_fault;
    int32_t cache_slot;  // negative: nothing is cached
    typename Pipe::Address cache;
    RegisterRotations<T, kWidth, kHeads, Path> rotations;
    typename Pipe::Parameter weights[kWeightHeads];
    typename Pipe::Values gains[kWeightHeads];
    typename Pipe::Parameter biases[kWeightHeads];
    RawScale<T> raw_scales[core::kOutputCount][kHeads];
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

  ROPEKIT_INLINE static core::Token token_of(const ThreadContext& context) {
    return {Path::allows(kOuterTokens) ? context.block.z : 0, context.block.x};
  }

  template <class Block>
  ROPEKIT_INLINE static void start(const Call& call, const Block& block,
                                   const ThreadContext& context, State& state) {
    const core::Token token = token_of(context);
    const uint32_t heads_per_thread = Path::uses(call.problem, kOneHead) ? 1 : kHeads;
    state.rotations.load_frequencies(call, context.thread.x);
    const ThreadWork& work = state.work =
        find_work<kWidth, Path>(call.problem, call.tiling, heads_per_thread, context.thread.x,
                                context.block.y * context.block_size.y + context.thread.y);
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
    state.slot =
        pipeline.uses(kStore) ? call.problem.slots.given.load_index(token) : core::RawIndex{};
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head)
      state.data[head] = pipeline.load_or_zeros(input, head);
    if (work.heads > 0) load_parameters(pipeline, state);
    read_settings(call, pipeline, state);

    // Without a branch here, the assembler makes some of these loads wait for the first ones.
    if (Path::allows(kStore) && work.heads <= 0) return;
    const core::TokenInfo info = lookup.resolve(pending);
    state.action = info.action;
    if (!Path::needs(kTables) || (info.action == Action::rotate && work.heads > 0))
      state.rotations.find(call.problem, work, info);
    if (pipeline.uses(kNorm)) {
      ROPEKIT_UNROLL
      for (int head = 0; head < kWeightHeads; ++head)
        pipeline.find_gains(head, {}, &state.weights[head], state.gains[head]);
    }
    find_slot(call, pipeline, token, state);
  }

  // Just before their use, where the compiler would read them, no load would hide their latency.
  ROPEKIT_INLINE static void read_settings(const Call& call, const Pipe& pipeline, State& state) {
    const auto& operand = call.problem.operands[state.work.operand];
    compute_now(state.result.first, operand.outputs[core::kResult].rows.head);
    if (Path::allows(kNorm)) compute_now(operand.norm.inverse_size, operand.norm.eps);
    if (Path::allows(kStore)) {
      const auto& rows = operand.outputs[core::kCache].rows;
      state.cache = pipeline.output(core::kCache, {0, 0});
      compute_now(state.cache.first, rows.outer, rows.inner, rows.head);
    }
  }

  // Without a store the slot reads as 0, and is not usable. That spares a branch.
  ROPEKIT_INLINE static void find_slot(const Call& call, const Pipe& pipeline, core::Token token,
                                       State& state) {
    state.may_have_fault = state.action != Action::rotate;
    state.cache_slot = -1;
    if constexpr (Path::allows(kStore)) {
      const auto lookup = core::lookup<Path>(call.problem);
      const int64_t given = call.problem.slots.given.decode(state.slot);
      state.cache_slot = lookup.resolve_slot(token, given, state.action);
      if (pipeline.uses(kStore)) state.may_have_fault = given >= 0 && state.cache_slot < 0;
      state.cache = pipeline.at_slot(state.cache,
                                     lookup.in_cache(state.cache_slot < 0 ? 0 : state.cache_slot));
      compute_now(state.cache.first);
    }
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
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      state.raw_scales[core::kResult][head] = pipeline.load_scale(core::kResult, present(head));
      state.raw_scales[core::kCache][head] = pipeline.load_scale(core::kCache, present(head));
    }
  }

  ROPEKIT_INLINE static void finish(const Call& call, const ThreadContext& context, State& state) {
    const ThreadWork& work = state.work;
    const Pipe pipeline(call.problem, work);
    const auto lookup = core::lookup<Path>(call.problem);
    const core::Token token = token_of(context);
    const Action action = state.action;
    const int32_t slot = state.cache_slot;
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
      for_heads([&](int head) {
        pipeline.store(core::kCache, state.cache, head, Action::rotate, state.data[head]);
      });
    }

    if (pipeline.uses(kConvertsResult | kConvertsCache)) {
      const auto convert = [&](core::OutputIndex index, core::Token at, bool is_wanted) {
        if (!pipeline.has(index) || !pipeline.converts(index)) return;
        for_heads([&](int head) {
          pipeline.convert_and_store(index, at, head, action, is_wanted, values[head],
                                     pipeline.scale(index, head, state.raw_scales[index][head]),
                                     call.faults);
        });
      };
      convert(core::kResult, token, true);
      convert(core::kCache, lookup.in_cache(slot), slot >= 0);
    }
    if (core::unlikely(state.may_have_fault) && (context.thread.x | context.thread.y) == 0)
      report_token<Path>(call, token);
  }

  ROPEKIT_INLINE static void transform(const Pipe& pipeline, const State& state,
                                       typename Pipe::Values (&values)[kHeads]) {
    const auto normalize = [&] {
      ROPEKIT_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        const int own = head < kWeightHeads ? head : 0;
        pipeline.normalize(head, state.stats(pipeline, head), state.gains[own], &state.biases[own],
                           values[head]);
      }
    };
    pipeline.transform(
        normalize, [&](int head) { return state.rotations.of_head(head); }, values);
  }
};

}  // namespace ropekit::gpu
