// The schedule for a call that fills the GPU, and so is bound by memory. A thread starts its loads,
// helps to find the token's rotations while they are in flight, and then takes its heads through
// the pipeline one at a time, which keeps its registers few.
#pragma once

#include "cuda/faults.hpp"
#include "cuda/forward_stats.hpp"
#include "cuda/rotations.hpp"

namespace ropekit::gpu {

template <class T, int kWidth, class Path>
struct ThroughputKernel {
  using Call = KernelArgs<Path>;
  static constexpr int kHeads = max_heads_per_thread(sizeof(T) * kWidth);
  static constexpr bool kIsGeneral = Path::allows(kMultiPassNorm);
  static constexpr bool kIsExtended =
      Path::allows(kLayerNorm) && Path::allows(kNormAfter) && !kIsGeneral;
  // No other head has the same rotations, so each thread reads its own.
  static constexpr bool kHasOwnTables = Path::needs(kTablesPerHead);
  // These give a thread 72 registers, the extended kernels and those with own tables 80, and the
  // general ones 112.
  static constexpr uint32_t kMaxThreads = kIsExtended || kHasOwnTables ? 384 : kThroughputThreads;
  static constexpr uint32_t kMinBlocks =
      kIsGeneral || kIsExtended || kHasOwnTables ? 2 : kThroughputBlocks;

  struct State : ForwardState<T, kWidth, kHeads, Path> {
    core::TokenInfo info;  // with kHasOwnTables
  };

  template <class Block>
  ROPEKIT_INLINE static void run(const Call& call, Block& block) {
    NormPasses<Path> visit(call.problem, call.tiling);
    while (true) {
      block.each_thread([&](const ThreadContext& context, State& state) {
        state.work =
            find_work<kWidth, Path>(call.problem, call.tiling, call.tiling.heads_per_thread,
                                    context.thread.x, visit.row(call.tiling, context));
        block.wait_for_earlier_kernels();
        block.let_later_kernels_start();
        if (has_token(call, context)) return start(call, context, state);
        state.work.heads = 0;
      });
      if (!kHasOwnTables) block.sync();
      if (Path::uses(call.problem, kNorm)) {
        sum_norm_groups<T, kWidth, kHeads, false>(
            call, block, visit, [&](const ThreadContext& context, const State&, int) {
              Rotations::prevent_register_caching();
              static_assert(!kHasOwnTables || !Path::allows(kNormAfter),
                            "a norm after the rotation needs shared rotations");
              return [&](int pair) { return Rotations(call, context)(pair); };
            });
      }
      block.each_thread([&](const ThreadContext& context, State& state) {
        if (!visit.does(visit.kWrite)) return;
        if (has_token(call, context)) finish(call, context, state);
        check_cu_seqlens<Path>(call, context);
      });
      if (!visit.next()) return;
      block.sync();
    }
  }

 private:
  using Pipe = Pipeline<T, kWidth, Path>;
  using Rotations = SharedRotations<T, kWidth, Path, Call>;
  using Action = core::TokenAction;

  ROPEKIT_INLINE static uint32_t token_number(const Call& call, const ThreadContext& context) {
    return call.tiling.row_blocks_along_x.quotient(context.block.x) * context.block_size.z +
           context.thread.z;
  }
  ROPEKIT_INLINE static bool has_token(const Call& call, const ThreadContext& context) {
    return token_number(call, context) < call.problem.tokens.count;
  }
  ROPEKIT_INLINE static core::Token token_of(const Call& call, const ThreadContext& context) {
    return call.problem.tokens.at(token_number(call, context));
  }

  // A wait for one load is often a wait for all earlier ones, since loads share a few counters. So
  // the data's loads go just before the last loads that the rotations need: the table's, or else
  // the position's.
  ROPEKIT_INLINE static void start(const Call& call, const ThreadContext& context, State& state) {
    const core::Token token = token_of(call, context);
    const auto lookup = core::lookup<Path>(call.problem);
    if constexpr (kHasOwnTables) {
      const auto pending = lookup.load(token);
      load(call, token, state);
      state.info = lookup.resolve(pending);
      if (state.info.action == Action::rotate) prefetch_own_tables(call, state);
    } else if constexpr (Path::needs(kTables)) {
      const Rotations rotations(call, context);
      const core::TokenInfo info =
          rotations.computes_rotations() ? lookup.resolve(lookup.load(token)) : core::TokenInfo{};
      load(call, token, state);
      if (rotations.computes_rotations()) rotations.find(state.work, info, 0);
    } else {
      const Rotations rotations(call, context);
      load(call, token, state);
      if (!rotations.computes_rotations()) return;
      const uint64_t frequency = rotations.load_frequency(state.work);
      rotations.prefetch_other_axes(token);
      rotations.find(state.work, lookup.resolve(lookup.load(token)), frequency);
    }
  }

  // Loaded now, they would hold 32 registers during the norm.
  ROPEKIT_INLINE static void prefetch_own_tables(const Call& call, const State& state) {
    const uint32_t entry_bytes =
        call.problem.tables[0].cos.dtype == ROPEKIT_FLOAT32 ? sizeof(float) : sizeof(T);
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      if (head >= state.work.heads) break;
      const core::TableCell cell = core::table_cell<Path>(
          call.problem, state.info, state.work.first_head + head, state.work.fragment * kWidth);
      const uint32_t offset = cell.column * entry_bytes;
      prefetch(cell.cos_row + offset);
      prefetch(cell.sin_row + offset);
    }
  }

  ROPEKIT_INLINE static auto rotations_of(const Call& call, const ThreadContext& context,
                                          const State& state, int head) {
    if constexpr (kHasOwnTables) {
      ThreadWork work = state.work;
      work.first_head += head;
      work.heads = 1;
      RegisterRotations<T, kWidth, 1, Path> own;
      own.find(call.problem, work, state.info);
      return [own](int pair) { return own.of_head(0)(pair); };
    } else {
      return Rotations(call, context);
    }
  }

  // The slot comes last, so that the data's loads cannot wait for it.
  ROPEKIT_INLINE static void load(const Call& call, core::Token token, State& state) {
    load_data(call, token, state);
    if (Path::uses(call.problem, kStore)) state.slot = call.problem.slots.given.load_index(token);
  }

  ROPEKIT_INLINE static void load_data(const Call& call, core::Token token, State& state) {
    const auto lookup = core::lookup<Path>(call.problem);
    const Pipe pipeline(call.problem, state.work);
    if (lookup.is_absent(token)) state.work.heads = 0;
    if (pipeline.uses(kShift)) {
      Action action = Action::rotate;
      const int32_t slot =
          lookup.resolve_slot(token, call.problem.slots.given.index(token), action);
      if (slot < 0) state.work.heads = 0;
      token = lookup.in_cache(slot);
    }
    if (state.work.heads <= 0) return;

    typename Pipe::Address input = pipeline.input(token);
    input.first = core::opaque(input.first);
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      if (head < state.work.heads) state.data[head] = pipeline.load(input, head);
    }
    state.result = pipeline.output(core::kResult, token);
    state.result.first = core::opaque(state.result.first);
  }

  ROPEKIT_INLINE static void finish(const Call& call, const ThreadContext& context, State& state) {
    const auto lookup = core::lookup<Path>(call.problem);
    const Pipe pipeline(call.problem, state.work);
    Action action = kHasOwnTables ? state.info.action : Rotations(call, context).action();
    bool may_have_fault = action != Action::rotate;
    int32_t slot = -1;
    if (pipeline.uses(kStore)) {
      const int64_t given = call.problem.slots.given.decode(state.slot);
      slot = lookup.resolve_slot({}, given, action);
      may_have_fault = given >= 0 && slot < 0;
    }

    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      if (head >= state.work.heads) break;
      typename Pipe::Values values[1];
      // Even if they are not needed: a value that is set on only some paths holds its register from
      // the start of the kernel.
      state.data[head].unpack(values[0]);
      const bool changes = pipeline.changes(action);
      if (changes) {
        Rotations::prevent_register_caching();
        pipeline.transform([&] { normalize(pipeline, state, head, values[0]); },
                           [&](int) { return rotations_of(call, context, state, head); }, values);
        state.data[head] = Pipe::Data::pack(values[0]);
      }

      const auto convert = [&](core::OutputIndex index, core::Token token, bool is_wanted) {
        pipeline.convert_and_store(index, token, head, action, is_wanted, values[0],
                                   pipeline.scale(index, head, pipeline.load_scale(index, head)),
                                   call.faults);
      };
      if (pipeline.has(core::kResult)) {
        if (pipeline.converts(core::kResult)) {
          convert(core::kResult, token_of(call, context), true);
        } else if (changes || !pipeline.in_place()) {
          pipeline.store(core::kResult, state.result, head, action, state.data[head]);
        }
      }
      if (pipeline.has(core::kCache)) {
        if (core::unlikely(pipeline.converts(core::kCache))) {
          convert(core::kCache, lookup.in_cache(slot), slot >= 0);
        } else if (slot >= 0) {
          pipeline.store(core::kCache, pipeline.output(core::kCache, lookup.in_cache(slot)), head,
                         Action::rotate, state.data[head]);
        }
      }
    }
    if (core::unlikely(may_have_fault) && (context.thread.x | context.thread.y) == 0)
      report_token<Path>(call, token_of(call, context));
  }

  // The parameters stay in the L1 cache, so they are loaded only now.
  ROPEKIT_INLINE static void normalize(const Pipe& pipeline, const State& state, int head,
                                       typename Pipe::Values& values) {
    typename Pipe::Values gains;
    pipeline.find_gains(head, pipeline.parameter_channels(), nullptr, gains);
    pipeline.normalize(head, state.stats(pipeline, head), gains, nullptr, values);
  }
};

}  // namespace ropekit::gpu
