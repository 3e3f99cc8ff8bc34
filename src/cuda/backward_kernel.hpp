// The schedule for the backward pass of a norm and a rotation. One pass over the data gives the
// inputs' gradients, and leaves partial sums of the parameters' gradients in the workspace.
//
// The Job is the adjoint rotation. So its input is the result's gradient, at ThreadWork::in, and
// the forward call's input lies at ThreadWork::out.
#pragma once

#include "cuda/faults.hpp"
#include "cuda/group_sums.hpp"
#include "cuda/pipeline.hpp"
#include "cuda/rotations.hpp"

namespace ropekit::gpu {

template <class Path>
struct BackwardArgs : KernelArgs<Path> {
  ViewFor<Path> inputs[2];
  core::GradWorkspace workspace;

  void fill(const core::Job& job, const Plan& plan, FaultRecord* record,
            const core::NormBackward& backward) {
    KernelArgs<Path>::fill(job, plan, record);
    for (const uint32_t index : {core::kQ, core::kK}) assign(inputs[index], backward.inputs[index]);
    workspace = backward.workspace;
  }
};

template <class T, int kWidth, class Path>
struct BackwardKernel {
  using Call = BackwardArgs<Path>;
  static constexpr uint32_t kMaxThreads = kBackwardThreads;
  static constexpr uint32_t kMinBlocks = Path::allows(kBias) ? 1 : kBackwardBlocks;

  using Pipe = Pipeline<T, kWidth, Path>;
  using Real = typename Pipe::Real;
  using Values = typename Pipe::Values;
  enum Sum { kSquares, kDot, kGradSum };  // NormGrad's arguments
  static constexpr int kSumCount = Path::allows(kLayerNorm) ? 3 : 2;

  struct State {
    ThreadWork work;
    bool is_live;  // it has data, and its token is rotated
    typename Pipe::Data input;
    typename Pipe::Data result_grad;
    Values norm_grad;  // of the norm's result
    Values weight_grad;
    Values bias_grad;
    Real input_sum[1];
    Real sums[kSumCount];
  };

  // A block that holds whole norm groups keeps the parameters' gradients in registers over all of
  // its tokens. With kMultiPassNorm a thread's channels change, so it adds them to the workspace
  // each time.
  template <class Block>
  ROPEKIT_INLINE static void run(const Call& call, Block& block) {
    block.each_thread([&](const ThreadContext& context, State& state) {
      block.wait_for_earlier_kernels();
      block.let_later_kernels_start();
      check_cu_seqlens<Path>(call, context);
      NormPasses<Path> visit(call.problem, call.tiling);
      do {
        state.work = work_of(call, context, visit);
        flush(call, context, state, false);
      } while (visit.next_step());
    });

    const uint32_t stride = token_stride(call, block);
    for (uint32_t first = token_block(call, block.index().x) * block.size().z;
         first < call.problem.tokens.count; first += stride) {
      NormPasses<Path> visit(call.problem, call.tiling);
      do {
        run_visit(call, block, first, visit);
      } while (visit.next());
    }
    if (Path::uses(call.problem, kMultiPassNorm)) return;
    block.each_thread(
        [&](const ThreadContext& context, State& state) { flush(call, context, state, true); });
  }

 private:
  using Rotations = SharedRotations<T, kWidth, Path, Call>;

  ROPEKIT_INLINE static uint32_t token_block(const Call& call, uint32_t along_x) {
    return call.tiling.row_blocks_along_x.quotient(along_x);
  }

  template <class Block>
  ROPEKIT_INLINE static uint32_t token_stride(const Call& call, const Block& block) {
    return token_block(call, block.grid_size().x) * block.size().z;
  }

  ROPEKIT_INLINE static ThreadWork work_of(const Call& call, const ThreadContext& context,
                                           const NormPasses<Path>& visit) {
    return find_work<kWidth, Path>(call.problem, call.tiling, 1, context.thread.x,
                                   visit.row(call.tiling, context));
  }

  template <class Block>
  ROPEKIT_INLINE static void run_visit(const Call& call, Block& block, uint32_t first,
                                       const NormPasses<Path>& visit) {
    const auto token_of = [&](const ThreadContext& context) {
      return call.problem.tokens.at(first + context.thread.z);
    };
    const auto uses = [&](core::Features any) { return Path::uses(call.problem, any); };
    block.each_thread([&](const ThreadContext& context, State& state) {
      if (uses(kMultiPassNorm)) state.work = work_of(call, context, visit);
      // A value that is set on only some paths would hold its register throughout the loop.
      state.is_live = false;
      state.input = state.result_grad = {};
      if (first + context.thread.z < call.problem.tokens.count)
        start(call, context, token_of(context), state);
      prefetch(call, context, first + token_stride(call, block) + context.thread.z, state.work);
    });
    block.sync();
    block.each_thread([&](const ThreadContext& context, State& state) {
      state.result_grad.unpack(state.norm_grad);
      if (state.is_live) find_norm_grad(call, context, token_of(context), state);
    });

    if (uses(kLayerNorm) && visit.does(visit.kMean)) {
      block.each_thread([&](const ThreadContext& context, State& state) {
        if (visit.starts_pass()) state.input_sum[0] = 0;
        const Pipe pipeline(call.problem, state.work);
        if (!state.is_live || !pipeline.normalizes()) return;
        Values inputs;
        norm_input(call, context, state, inputs);
        state.input_sum[0] += pipeline.sum(inputs);
      });
      if (visit.ends_pass())
        sum_over_group<1, false, Path>(call, block, kSumCount,
                                       [](State& state) { return state.input_sum; });
    }
    if (visit.does(visit.kSums)) {
      block.each_thread([&](const ThreadContext& context, State& state) {
        add_sums(call, context, visit.starts_pass(), state);
      });
      if (visit.ends_pass())
        sum_over_group<kSumCount, false, Path>(call, block, 0,
                                               [](State& state) { return state.sums; });
    }

    // The next visit must not replace rotations that are still to be read. RowSums had a barrier.
    if (!uses(kNormAfter | kRowSums)) block.sync();
    if (visit.does(visit.kWrite)) {
      block.each_thread([&](const ThreadContext& context, State& state) {
        if (state.is_live) write_grads(call, context, token_of(context), state);
        if (uses(kMultiPassNorm)) flush(call, context, state, true);
      });
    }
    if (uses(kNormAfter | kMultiPassNorm)) block.sync();
  }

  ROPEKIT_INLINE static auto forward_input(const Call& call, core::Token token,
                                           const ThreadWork& work) {
    return Pipe::Address::in(call.inputs[work.operand], token, work.first_head, work.out);
  }

  // There are no registers for a second token, and few blocks to keep memory busy while one
  // computes.
  ROPEKIT_INLINE static void prefetch(const Call& call, const ThreadContext& context,
                                      uint32_t number, const ThreadWork& work) {
    if (Path::allows(kGenericLayout) || number >= call.problem.tokens.count || work.heads <= 0)
      return;
    const core::Token token = call.problem.tokens.at(number);
    Pipe(call.problem, work).input(token).prefetch();
    forward_input(call, token, work).prefetch();
    Rotations(call, context).prefetch_table_rows(work, token);
  }

  ROPEKIT_INLINE static void start(const Call& call, const ThreadContext& context,
                                   core::Token token, State& state) {
    const ThreadWork& work = state.work;
    state.is_live = work.heads > 0;
    if (state.is_live) {
      state.result_grad = Pipe(call.problem, work).input(token).load();
      state.input = forward_input(call, token, work).load();
    }
    const Rotations rotations(call, context);
    if (!rotations.computes_rotations()) return;
    const uint64_t frequency = rotations.load_frequency(work);
    rotations.prefetch_other_axes(token);
    rotations.find(work, core::lookup<Path>(call.problem).locate(token), frequency);
  }

  ROPEKIT_INLINE static void find_norm_grad(const Call& call, const ThreadContext& context,
                                            core::Token token, State& state) {
    const Pipe pipeline(call.problem, state.work);
    const Rotations rotations(call, context);
    if (core::unlikely(rotations.action() != core::TokenAction::rotate)) {
      pipeline.store(core::kResult, pipeline.output(core::kResult, token), 0, rotations.action(),
                     state.result_grad);
      state.is_live = false;
      if ((context.thread.x | context.thread.y) == 0) report_token<Path>(call, token);
      return;
    }
    Rotations::prevent_register_caching();
    if (state.work.rotates && !pipeline.uses(kNormAfter))
      pipeline.rotate(state.norm_grad, rotations);
  }

  // With kNormAfter this repeats the forward rotation, which is the transpose of the Job's.
  ROPEKIT_INLINE static void norm_input(const Call& call, const ThreadContext& context,
                                        const State& state, Values& values) {
    state.input.unpack(values);
    if (!Path::uses(call.problem, kNormAfter) || !state.work.rotates) return;
    const Rotations rotations(call, context);
    device::rotate(values, core::output_pairing<Path>(call.problem),
                   core::input_pairing<Path>(call.problem),
                   [&](int pair) { return rotations(pair).transposed(); });
  }

  ROPEKIT_INLINE static Channels parameter_channels(const Pipe& pipeline, const ThreadWork& work) {
    return pipeline.parameter_channels(pipeline.uses(kNormAfter) ? work.in : work.out);
  }

  // The norm's input less its mean, and what it is multiplied by.
  ROPEKIT_INLINE static void find_operands(const Call& call, const ThreadContext& context,
                                           const State& state, Values& inputs, Values& gains) {
    const Pipe pipeline(call.problem, state.work);
    pipeline.find_gains(0, parameter_channels(pipeline, state.work), nullptr, gains);
    norm_input(call, context, state, inputs);
    if (pipeline.uses(kLayerNorm))
      pipeline.center(inputs, pipeline.group().mean(state.input_sum[0]));
  }

  ROPEKIT_INLINE static void add_sums(const Call& call, const ThreadContext& context, bool is_first,
                                      State& state) {
    ROPEKIT_UNROLL
    for (Real& sum : state.sums) sum = is_first ? 0 : sum;
    const Pipe pipeline(call.problem, state.work);
    if (!state.is_live || !pipeline.normalizes()) return;
    Values inputs;
    Values gains;
    find_operands(call, context, state, inputs, gains);
    Real terms[3] = {};
    ROPEKIT_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) {
      const Real weighted = state.norm_grad[i] * gains[i];
      terms[kSquares] = std::fma(inputs[i], inputs[i], terms[kSquares]);
      terms[kDot] = std::fma(weighted, inputs[i], terms[kDot]);
      terms[kGradSum] += weighted;
    }
    ROPEKIT_UNROLL
    for (int i = 0; i < kSumCount; ++i) state.sums[i] += terms[i];
  }

  ROPEKIT_INLINE static void write_grads(const Call& call, const ThreadContext& context,
                                         core::Token token, State& state) {
    const Pipe pipeline(call.problem, state.work);
    Values& grads = state.norm_grad;
    if (pipeline.normalizes()) {
      const Real grad_sum = pipeline.uses(kLayerNorm) ? state.sums[kSumCount - 1] : 0;
      const auto backward = device::NormGrad<Real>::of(pipeline.group(), state.sums[kSquares],
                                                       state.sums[kDot], grad_sum);
      Values inputs;
      Values gains;
      find_operands(call, context, state, inputs, gains);
      ROPEKIT_UNROLL
      for (int i = 0; i < 2 * kWidth; ++i) {
        state.weight_grad[i] += backward.of_weight(inputs[i], grads[i]);
        if (Path::allows(kBias)) state.bias_grad[i] += grads[i];
        grads[i] = backward.of_input(inputs[i], grads[i], gains[i]);
      }
    }
    if (state.work.rotates && pipeline.uses(kNormAfter))
      pipeline.rotate(grads, Rotations(call, context));
    pipeline.output(core::kResult, token).store(Pipe::Data::pack(grads));
  }

  // Adds the thread's sums to its columns of the workspace, or else clears those. No other thread
  // touches these columns of this row, so it needs no atomics.
  ROPEKIT_INLINE static void flush(const Call& call, const ThreadContext& context, State& state,
                                   bool adds) {
    const ThreadWork& work = state.work;
    const Pipe pipeline(call.problem, work);
    const auto flush_to = [&](int64_t offset, Values& sums) {
      if (work.heads > 0 && pipeline.normalizes()) {
        const core::GradWorkspace& workspace = call.workspace;
        const uint32_t row =
            token_block(call, context.block.x) * context.block_size.z + context.thread.z;
        Real* head = static_cast<Real*>(workspace.data) + row * workspace.columns + offset +
                     workspace.first_column[work.operand] +
                     int64_t{work.first_head} * call.problem.operands[work.operand].head_size;
        const auto columns = FragmentAddress<Real, kWidth, Path>::in(
            reinterpret_cast<char*>(head), sizeof(Real), parameter_channels(pipeline, work));
        Values totals = {};
        if (adds) {
          columns.load().unpack(totals);
          ROPEKIT_UNROLL
          for (int i = 0; i < 2 * kWidth; ++i) totals[i] += sums[i];
        }
        columns.store(device::Fragment<Real, kWidth>::pack(totals));
      }
      ROPEKIT_UNROLL
      for (Real& sum : sums) sum = 0;
    };
    flush_to(0, state.weight_grad);
    if (pipeline.uses(kBias)) flush_to(call.workspace.bias_columns, state.bias_grad);
  }
};

}  // namespace ropekit::gpu
