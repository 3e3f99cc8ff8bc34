// The forward kernel: load, find the coefficients meanwhile, then turn and store. A fused one also
// normalises before the turn, and writes a cache after it.
//
// A kernel is written as phases. block.phase(f) runs f(where, registers) on every thread and ends
// in a barrier, so the tests can run the same code on the host, one phase at a time.
#pragma once

#include "cuda/norm.hpp"
#include "cuda/turning.hpp"

namespace ropekit::cuda {

template <class T, int kWidth, class Kind>
struct RotateKernel {
  using Parameters = cuda::Parameters;
  using Call = CallView<T, Kind>;
  using Real = core::RealFor<T>;
  using Data = Share<T, kWidth>;
  using Values = Real[2 * kWidth];
  static constexpr bool kFused = Kind::kFused;
  static constexpr int kMostHeads = most_heads_per_thread(sizeof(T) * kWidth, kFused);
  static constexpr uint32_t kMostThreads = kForwardThreads;
  static constexpr uint32_t kLeastBlocks = Kind::kUsual ? (kFused ? K_FBLOCKS : K_BLOCKS)
                                           : kFused     ? 2
                                                        : 3;

  struct Registers {
    Seat seat;
    const T* in;  // at the first packet of the first head
    T* out;
    int64_t slot;
    Data heads[kMostHeads];
    Values weighted[kMostHeads];  // replaces `heads` in a fused kernel
  };

  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& parameters, Block& block) {
    const Call call(parameters);
    Step step;
    while (true) {
      block.phase([&](const Where& where, Registers& own) {
        const uint32_t number = token_number(where);
        const bool has_token = number < call.problem.tokens.count;
        const bool has_row = has_token && where.thread.y >= call.tiling.finder_rows;
        own.seat.heads = 0;
        if (has_row) {
          take_seat(call, where, step, own);
          block.wait_for_earlier_kernels();
          load(call, where, own);
        }
        if (has_token && where.thread.y < kWidth) {
          const PairFinder<kWidth, Call> pairs(call, where, unit_of(call.tiling, where, step));
          block.wait_for_earlier_kernels();
          pairs.share(number);
        }
        if (!has_token) block.wait_for_earlier_kernels();
        if (kFused && has_row) weigh(call, where, step, own);
      });
      if (kFused && call.tiling.sums_across_heads) {
        block.phase(
            [&](const Where& where, Registers&) { Sums<Real>(call.tiling, where).add_rows(); });
      }
      block.last_phase([&](const Where& where, Registers& own) {
        if (own.seat.heads > 0) finish(call, where, own);
        if (step.is_first()) check_boundaries(call, where);
      });
      if (!kFused || !core::rarely(step.advance(call.tiling))) return;
      block.barrier();
    }
  }

 private:
  ROPEKIT_INLINE static uint32_t token_number(const Where& where) {
    return where.block.x * where.block_size.z + where.thread.z;
  }

  template <class Body>
  ROPEKIT_INLINE static void for_heads(const Seat& seat, const Body& body) {
    ROPEKIT_UNROLL
    for (int32_t head = 0; head < kMostHeads; ++head) {
      if (head >= seat.heads) return;
      body(static_cast<uint32_t>(head));
    }
  }

  ROPEKIT_INLINE static void aim(const Call& call, core::Token token, Registers& own) {
    const core::Operand& operand = call.operand(own.seat.operand);
    const Seat& seat = own.seat;
    own.in = core::opaque(at_channel<kWidth>(operand.in.row<T>(token, seat.first_head),
                                             operand.in.channel, seat.in.first));
    own.out = core::opaque(at_channel<kWidth>(operand.out.row<T>(token, seat.first_head),
                                              operand.out.channel, seat.out.first));
  }

  ROPEKIT_INLINE static void take_seat(const Call& call, const Where& where, Step step,
                                       Registers& own) {
    const uint32_t number = token_number(where);
    own.seat = find_seat<kWidth>(call, where, step);
    if (core::kOnDevice || own.seat.heads > 0) aim(call, call.problem.tokens.at(number), own);
  }

  // The loads start before the position is known, so that the two latencies overlap.
  ROPEKIT_INLINE static void load(const Call& call, const Where& where, Registers& own) {
    const core::Problem& problem = call.problem;
    const uint32_t number = token_number(where);
    Seat& seat = own.seat;
    if (core::rarely(problem.positions.tokens_end_early) &&
        core::is_past_last_sequence(problem.positions, number)) {
      seat.heads = 0;
    }
    if (kFused && call.stages.data_is_paged && seat.heads > 0) {
      own.slot = call.stages.slots.at(problem.tokens.at(number));
      core::Fate fate = core::Fate::rotate;
      if (checked_slot(call, where, own, fate) < 0) seat.heads = 0;
      if (seat.heads > 0) aim(call, core::page_and_row(call.stages, own.slot), own);
    }
    const core::Heads in = call.operand(seat.operand).in;
    for_heads(seat, [&](uint32_t head) {
      own.heads[head] = Data::load(own.in + head * in.head, in.channel, seat.in.from_first());
    });
    if (kFused && call.stages.slots.data != nullptr && seat.heads > 0) {
      own.slot = call.stages.slots.at(problem.tokens.at(number));
    }
  }

  ROPEKIT_INLINE static int64_t checked_slot(const Call& call, const Where& where,
                                             const Registers& own, core::Fate& fate) {
    return core::usable_slot(call.stages, token_number(where), own.slot, fate,
                             [&](const core::Fault& fault) {
                               if ((own.seat.unit | own.seat.first_head) == 0)
                                 call.raw.faults->record(fault);
                             });
  }

  ROPEKIT_INLINE static Real sum_of_squares(const Values& values) {
    Real sums[2] = {0, 0};
    ROPEKIT_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) sums[i % 2] = std::fma(values[i], values[i], sums[i % 2]);
    return sums[0] + sums[1];
  }

  // The part of the norm that needs no other thread. On the first step under a root, it also reads
  // ahead through the root's other steps: in place, they must be summed before anything is written.
  ROPEKIT_INLINE static void weigh(const Call& call, const Where& where, Step step,
                                   Registers& own) {
    const Tiling& tiling = call.tiling;
    const Seat& seat = own.seat;
    const core::Norm& norm = call.norm(seat.operand);
    Real sums[kMostHeads] = {};
    Values weights;
    for_heads(seat, [&](uint32_t head) {
      const bool normalises = norm.weight != nullptr;
      if (normalises && (head == 0 || norm.across_heads)) {
        load_weights<kWidth>(norm, seat.first_head + head, seat.in, weights);
      }
      own.heads[head].unpack(own.weighted[head]);
      if (!normalises) return;
      sums[head] = sum_of_squares(own.weighted[head]);
      ROPEKIT_UNROLL
      for (int i = 0; i < 2 * kWidth; ++i) own.weighted[head][i] *= weights[i];
    });
    if (!tiling.has_norm || step.unit != 0 || (norm.across_heads && step.row != 0)) return;

    while (core::rarely(step.advance(tiling)) && (norm.across_heads || step.unit != 0)) {
      Registers ahead{};
      take_seat(call, where, step, ahead);
      const core::Heads in = call.operand(ahead.seat.operand).in;
      for_heads(ahead.seat, [&](uint32_t head) {
        Values values;
        Data::load(ahead.in + head * in.head, in.channel, ahead.seat.in.from_first())
            .unpack(values);
        sums[head] += sum_of_squares(values);
      });
    }
    ROPEKIT_UNROLL
    for (uint32_t head = 0; head < kMostHeads; ++head) {
      if (head < tiling.heads_per_thread) Sums<Real>(tiling, where).post(head, sums[head]);
    }
  }

  ROPEKIT_INLINE static void finish(const Call& call, const Where& where, Registers& own) {
    const Seat& seat = own.seat;
    const core::Operand& operand = call.operand(seat.operand);
    const core::Norm& norm = call.norm(seat.operand);
    core::Fate fate = SharedUnit<kWidth, Call>::of(where).fate;
    const bool has_slot = kFused && call.stages.slots.data != nullptr;
    const int64_t slot = has_slot ? checked_slot(call, where, own, fate) : -1;
    const bool normalises = kFused && norm.weight != nullptr;
    const bool changes = fate == core::Fate::rotate && (seat.turns || normalises);

    if (!core::rarely(!changes && slot < 0)) {
      for_heads(seat, [&](uint32_t head) {
        Values& values = own.weighted[head];
        if (!kFused) own.heads[head].unpack(values);
        if (normalises) {
          const Real scale =
              core::inverse_rms(norm, Sums<Real>(call.tiling, where).total(norm, head));
          ROPEKIT_UNROLL
          for (Real& value : values) value *= scale;
        }
        if (!kFused || seat.turns) turn_unit<T, kWidth>(call, where, values);
        if (changes) {
          Data::pack(values).store(own.out + head * operand.out.head, operand.out.channel,
                                   seat.out.from_first());
        }
        if (slot >= 0 && seat.operand != core::kQ) write_cache(call, seat, slot, head, values);
      });
    }
    if (core::rarely(!changes) && !operand.in_place && (!kFused || seat.operand != core::kV)) {
      pass_through(operand, own);
    }
  }

  // Copies bits, to the channels that they came from.
  ROPEKIT_INLINE static void pass_through(const core::Operand& operand, const Registers& own) {
    const Seat& seat = own.seat;
    const Spots spots = seat.in.from_first();
    T* out = own.out + (int64_t{seat.in.first} - seat.out.first) * operand.out.channel;
    for_heads(seat, [&](uint32_t head) {
      const T* in = own.in + head * operand.in.head;
      const Data data = kFused ? Data::load(in, operand.in.channel, spots) : own.heads[head];
      data.store(out + head * operand.out.head, operand.out.channel, spots);
    });
  }

  ROPEKIT_INLINE static void write_cache(const Call& call, const Seat& seat, int64_t slot,
                                         uint32_t head, Values& values) {
    const core::Cache& cache = call.cache(seat.operand);
    if (sizeof(T) == 2 && core::rarely(call.problem.window.eager))
      Data::pack(values).unpack(values);
    const auto scale = static_cast<Real>(cache.scale);
    if (core::rarely(scale != 1)) {
      ROPEKIT_UNROLL
      for (Real& value : values) value /= scale;
    }
    const core::Token at = core::page_and_row(call.stages, slot);
    core::with_cache_type(cache.dtype, [&]<class Cached>(Cached) {
      Share<Cached, kWidth>::pack(values).store(cache.rows.row<Cached>(at, seat.first_head + head),
                                                cache.rows.channel, seat.out);
    });
  }
};

}  // namespace ropekit::cuda
