// The forward kernel: load, find the coefficients meanwhile, then turn and store. With kFused it
// also normalises before the turn, and writes a cache after it.
//
// A kernel is written as phases. block.phase(f) runs f(where, registers) on every thread and ends
// in a barrier, so the tests can run the same code on the host, one phase at a time.
#pragma once

#include "cuda/norm.hpp"
#include "cuda/turning.hpp"

namespace ropekit::cuda {

template <class T, int kWidth, bool kFused>
struct RotateKernel {
  using Parameters = cuda::Parameters;
  using Real = core::RealFor<T>;
  using Data = Share<T, kWidth>;
  static constexpr uint32_t kMostThreads = kForwardThreads;
  static constexpr uint32_t kLeastBlocks = kForwardBlocks;
  static constexpr int kMostHeads = most_heads_per_thread(sizeof(T) * kWidth);

  struct Registers {
    Seat seat;
    T* out;
    Data heads[kMostHeads];
  };

  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& call, Block& block) {
    Step step;
    while (true) {
      block.phase([&](const Where& where, Registers& own) {
        const uint32_t number = token_number(where);
        own.seat = find_seat<kWidth, kFused>(call, where, step);
        block.wait_for_earlier_kernels();
        load(call, number, own);
        share_coefficients<Real, kWidth, kFused>(call, where, number, own.seat.unit);
        if constexpr (kFused) post_squares(call, where, step, own);
      });
      if (kFused && call.tiling.sums_across_heads) {
        block.phase([&](const Where& where, Registers&) { Sums<Real>(call, where).add_rows(); });
      }
      block.last_phase([&](const Where& where, Registers& own) {
        finish(call, where, own);
        if (step.is_first()) check_boundaries_once(call, where);
      });
      if (!kFused || !core::rarely(step.advance(call.tiling))) return;
      block.barrier();
    }
  }

 private:
  ROPEKIT_INLINE static uint32_t token_number(const Where& where) {
    return where.block.x * where.block_size.z + where.thread.z;
  }

  // The loads start before the position is known, so that the two latencies overlap.
  ROPEKIT_INLINE static void load(const Parameters& call, uint32_t number, Registers& own) {
    const core::Problem& problem = call.problem;
    Seat& seat = own.seat;
    if (number >= problem.tokens.count) seat.heads = 0;
    if (core::rarely(problem.positions.tokens_end_early) &&
        core::is_past_last_sequence(problem.positions, number)) {
      seat.heads = 0;
    }
    if (seat.heads == 0) return;

    core::Token token = problem.tokens.at(number);
    if (kFused && core::rarely(call.stages.data_is_paged)) {
      const int64_t slot = call.stages.slots.at(token);
      if (slot < 0 || slot >= call.stages.slot_count) {
        seat.heads = 0;
        return;
      }
      token = core::page_and_row(call.stages, slot);
    }
    const core::Operand& operand = problem.operands[seat.operand];
    const T* in = operand.in.row<T>(token, seat.first_head);
    ROPEKIT_UNROLL
    for (uint32_t head = 0; head < kMostHeads; ++head) {
      if (head < seat.heads) {
        own.heads[head] = Data::load(in + head * operand.in.head, operand.in.channel, seat.in);
      }
    }
    const bool has_output = !kFused || seat.operand != core::kV;
    own.out = has_output ? operand.out.row<T>(token, seat.first_head) : nullptr;
  }

  ROPEKIT_INLINE static void add_squares(const Registers& own, Real (&sums)[kMostHeads]) {
    ROPEKIT_UNROLL
    for (uint32_t head = 0; head < kMostHeads; ++head) {
      if (head >= own.seat.heads) break;
      Real values[2 * kWidth];
      own.heads[head].unpack(values);
      Real halves[2] = {0, 0};
      ROPEKIT_UNROLL
      for (int i = 0; i < 2 * kWidth; ++i) halves[i % 2] += values[i] * values[i];
      sums[head] += halves[0] + halves[1];
    }
  }

  // On the first step under a root, also reads ahead through the root's other steps: in place, they
  // must be summed before anything is written.
  ROPEKIT_INLINE static void post_squares(const Parameters& call, const Where& where, Step step,
                                          const Registers& own) {
    const Tiling& tiling = call.tiling;
    const core::Norm& norm = call.stages.norms[own.seat.operand];
    if (tiling.sums_at == tiling.row_sums_at) return;  // the call has no norm
    if (step.unit != 0 || (norm.across_heads && step.row != 0)) return;

    Real sums[kMostHeads] = {};
    add_squares(own, sums);
    while (core::rarely(step.advance(tiling)) && (norm.across_heads || step.unit != 0)) {
      Registers ahead;
      ahead.seat = find_seat<kWidth, kFused>(call, where, step);
      load(call, token_number(where), ahead);
      add_squares(ahead, sums);
    }
    ROPEKIT_UNROLL
    for (uint32_t head = 0; head < kMostHeads; ++head) {
      if (head < tiling.heads_per_thread) Sums<Real>(call, where).post(head, sums[head]);
    }
  }

  ROPEKIT_INLINE static void finish(const Parameters& call, const Where& where, Registers& own) {
    const Seat& seat = own.seat;
    if (seat.heads == 0) return;
    const core::Operand& operand = call.problem.operands[seat.operand];
    const Verdict verdict = verdict_of(call, where);
    const bool normalises = kFused && call.stages.norms[seat.operand].weight != nullptr;
    const bool rotates = verdict.fate == core::Fate::rotate;
    const bool changes = rotates && (seat.turns || normalises);
    const bool writes = (changes || !operand.in_place) && (!kFused || own.out != nullptr);

    // A rolled loop keeps the code short, so the heads queue up in heads[0].
    ROPEKIT_NO_UNROLL
    for (uint32_t head = 0; head < seat.heads; ++head) {
      Data data = own.heads[0];
      Real values[2 * kWidth];
      data.unpack(values);
      if (changes) {
        if (normalises) normalise(call, where, seat, head, values);
        if (!kFused || seat.turns) turn_unit<T, kWidth>(call.problem.window, where, values);
        data = Data::pack(values);
      }
      if (writes) {
        data.store(own.out + head * operand.out.head, operand.out.channel,
                   changes ? seat.out : seat.in);
      }
      if (kFused && rotates && verdict.slot >= 0) cache(call, seat, verdict.slot, head, values);
      ROPEKIT_UNROLL
      for (int next = 1; next < kMostHeads; ++next) own.heads[next - 1] = own.heads[next];
    }
  }

  ROPEKIT_INLINE static void normalise(const Parameters& call, const Where& where, const Seat& seat,
                                       uint32_t head, Real (&values)[2 * kWidth]) {
    const core::Norm& norm = call.stages.norms[seat.operand];
    Real weights[2 * kWidth];
    load_weights<kWidth>(norm, seat.first_head + head, seat.in, weights);
    const Real scale = core::inverse_rms(norm, Sums<Real>(call, where).total(norm, head));
    ROPEKIT_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) values[i] = values[i] * scale * weights[i];
  }

  ROPEKIT_INLINE static void cache(const Parameters& call, const Seat& seat, int32_t slot,
                                   uint32_t head, Real (&values)[2 * kWidth]) {
    const core::Cache& cache = call.stages.caches[seat.operand];
    if (cache.rows.data == nullptr) return;
    if (sizeof(T) == 2 && core::rarely(call.problem.window.eager))
      Data::pack(values).unpack(values);
    if (core::rarely(cache.scale != 1)) {
      ROPEKIT_UNROLL
      for (Real& value : values) value /= static_cast<Real>(cache.scale);
    }
    const core::Token at = core::page_and_row(call.stages, slot);
    core::with_cache_type(cache.dtype, [&]<class Cached>(Cached) {
      Share<Cached, kWidth>::pack(values).store(cache.rows.row<Cached>(at, seat.first_head + head),
                                                cache.rows.channel, seat.out);
    });
  }
};

}  // namespace ropekit::cuda
