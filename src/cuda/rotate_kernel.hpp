// The forward kernel: load, find the coefficients meanwhile, then turn and store. A fused one also
// normalises before the turn, and writes a cache after it.
//
// A kernel is written as phases. block.phase(f) runs f(where, registers) on every thread and ends
// in a barrier, and last_phase does so without one. So the tests can run the same code on the host,
// one phase at a time.
#pragma once

#include "cuda/cache.hpp"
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
  static constexpr int kMostHeads = heads_per_thread(sizeof(T) * kWidth);
  static constexpr uint32_t kMostThreads = kForwardThreads;
  static constexpr uint32_t kLeastBlocks = kFused && !Kind::kUsual ? 2 : kForwardBlocks;

  struct Registers {
    Seat seat;
    const T* in;  // at the first packet of the first head
    T* out;
    core::IndexWords slot;
    Data heads[kMostHeads];
    Real squares[kMostHeads];
  };

  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& parameters, Block& block) {
    const Call call(parameters);
    Step step;
    while (true) {
      block.phase([&](const Where& where, Registers& own) {
        own.seat = find_seat<kWidth>(call, where, step);
        block.wait_for_earlier_kernels();
        block.let_later_kernels_start();
        if (token_number(call, where) < call.problem.tokens.count) return start(call, where, own);
        own.seat.heads = 0;
      });
      if (kFused && call.tiling.has_norm && step.unit == 0) sum_under_roots(call, block, step);
      block.last_phase([&](const Where& where, Registers& own) {
        if (own.seat.heads > 0) finish(call, where, own);
        if (step.is_first()) check_boundaries(call, where);
      });
      if (!kFused || !core::rarely(step.advance(call.tiling))) return;
      block.barrier();
    }
  }

 private:
  ROPEKIT_INLINE static uint32_t token_number(const Call& call, const Where& where) {
    return call.tiling.row_blocks_along_x.quotient(where.block.x) * where.block_size.z +
           where.thread.z;
  }

  template <class Body>
  ROPEKIT_INLINE static void for_heads(const Seat& seat, const Body& body) {
    ROPEKIT_UNROLL
    for (int32_t head = 0; head < kMostHeads; ++head) {
      if (head >= seat.heads) return;
      body(static_cast<uint32_t>(head));
    }
  }

  // The first packet of the seat's first head.
  ROPEKIT_INLINE static T* first_packet(const core::Heads& tensor, core::Token token,
                                        const Seat& seat, Spots spots) {
    return core::opaque(
        at_channel<kWidth>(tensor.row<T>(token, seat.first_head), tensor.channel, spots.first));
  }

  // A wait for one load is often a wait for all earlier ones, since loads share a few counters. So
  // the data's loads go just before the last loads that the coefficients need: the position's, or
  // else the table's.
  ROPEKIT_INLINE static void start(const Call& call, const Where& where, Registers& own) {
    const uint32_t number = token_number(call, where);
    const bool finds = where.thread.y < kWidth;
    if constexpr (Kind::kUsual && !Kind::kTableFree) {
      const PairFinder<kWidth, Call> finder(call, where, own.seat.unit);
      const core::Place place = finds ? finder.locate(number) : core::Place{};
      load(call, where, own);
      if (finds) finder.share_at(place);
    } else {
      load(call, where, own);
      if (finds) PairFinder<kWidth, Call>(call, where, own.seat.unit).share(number);
    }
  }

  ROPEKIT_INLINE static void load(const Call& call, const Where& where, Registers& own) {
    const core::Positions& positions = call.problem.positions;
    const core::Stages& stages = call.stages;
    core::Token token = call.problem.tokens.at(token_number(call, where));
    if (kFused && stages.slots.data != nullptr) own.slot = stages.slots.words_at(token);
    Seat& seat = own.seat;
    if (core::rarely(positions.tokens_end_early) &&
        core::is_past_last_sequence(positions, token_number(call, where))) {
      seat.heads = 0;
    }
    if (kFused && stages.data_is_paged && seat.heads > 0) {
      core::Fate fate = core::Fate::rotate;
      const int64_t slot = checked_slot(call, where, own, fate);
      if (slot < 0) seat.heads = 0;
      token = core::page_and_row(stages.page_size, slot);
    }
    if (seat.heads <= 0) return;

    const core::Operand& operand = call.operand(seat.operand);
    own.in = first_packet(operand.in, token, seat, seat.in);
    for_heads(seat, [&](uint32_t head) {
      own.heads[head] =
          Data::load(own.in + head * operand.in.head, operand.in.channel, seat.in.from_first());
    });
    own.out = first_packet(operand.out, token, seat, seat.out);
  }

  ROPEKIT_INLINE static int64_t checked_slot(const Call& call, const Where& where,
                                             const Registers& own, core::Fate& fate) {
    const auto record = [&](const core::Fault& fault) {
      if ((own.seat.unit | own.seat.first_head) == 0) call.raw.faults->record(fault);
    };
    return core::usable_slot(call.stages, token_number(call, where),
                             call.stages.slots.value(own.slot), fate, record);
  }

  // Leaves in own.squares the sum under each head's root.
  template <class Block>
  ROPEKIT_INLINE static void sum_under_roots(const Call& call, Block& block, Step step) {
    const Tiling& tiling = call.tiling;
    const bool across_heads = block_is_across_heads(call, block.index());
    if (across_heads && step.row != 0) return;
    block.last_phase([&](const Where& where, Registers& own) {
      sum_own_squares(call, where, step, across_heads, own);
    });
    block.template add_along_x<kMostHeads>([](Registers& own) { return own.squares; });
    if (!across_heads) return;
    block.phase([&](const Where& where, Registers& own) {
      RowSums<Real>(tiling, where).post(tree_sum<kMostHeads>([&](int head) {
        return own.squares[head];
      }));
    });
    block.last_phase([&](const Where& where, Registers& own) {
      const Real total = RowSums<Real>(tiling, where).total();
      ROPEKIT_UNROLL
      for (Real& sum : own.squares) sum = total;
    });
  }

  // It also reads ahead through the root's later steps: in place, they must be summed before
  // anything is written.
  ROPEKIT_INLINE static void sum_own_squares(const Call& call, const Where& where, Step step,
                                             bool across_heads, Registers& own) {
    const auto squares_of = [&](const Data& data) {
      return sum_of_squares(data, call.problem.window.reads_adjacent);
    };
    ROPEKIT_UNROLL
    for (int32_t head = 0; head < kMostHeads; ++head) {
      own.squares[head] = head < own.seat.heads ? squares_of(own.heads[head]) : 0;
    }
    if (token_number(call, where) >= call.problem.tokens.count) return;
    while (core::rarely(step.advance(call.tiling)) && (across_heads || step.unit != 0)) {
      const Seat ahead = find_seat<kWidth>(call, where, step);
      const core::Heads in = call.operand(ahead.operand).in;
      for_heads(ahead, [&](uint32_t head) {
        const T* row =
            in.row<T>(call.problem.tokens.at(token_number(call, where)), ahead.first_head + head);
        own.squares[head] += squares_of(Data::load(row, in.channel, ahead.in));
      });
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
        Values values;
        own.heads[head].unpack(values);
        if (normalises) {
          Values weights;
          load_weights<kWidth>(norm, seat.first_head + head, seat.in, weights);
          normalise(values, weights, static_cast<Real>(norm.weight_offset),
                    core::inverse_rms(norm, own.squares[head]));
        }
        if (!kFused || seat.turns) turn_by_shared<T>(call, where, values);
        if (changes) {
          Data::pack(values).store(own.out + head * operand.out.head, operand.out.channel,
                                   seat.out.from_first());
        }
        if (slot < 0 || seat.operand == core::kQ) return;
        if (sizeof(T) == 2 && core::rarely(call.problem.window.eager)) {
          Data::pack(values).unpack(values);
        }
        write_cache<kWidth>(call.cache(seat.operand),
                            core::page_and_row(call.stages.page_size, slot), seat.first_head + head,
                            seat.out, values);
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
};

}  // namespace ropekit::cuda
