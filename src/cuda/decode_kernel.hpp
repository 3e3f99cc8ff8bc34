// The stages of rotate_kernel.hpp in the order that suits a decode step: every address, then every
// load, then the arithmetic. A token gets the same bits from either kernel.
#pragma once

#include "cuda/cache.hpp"
#include "cuda/decode_plan.hpp"
#include "cuda/norm.hpp"
#include "cuda/turning.hpp"

namespace ropekit::cuda {

struct DecodeParameters {
  DecodeCall call;
  FaultRecord* faults;
  core::Cache caches[core::kOperandCount];  // read only if they convert
  alignas(kWidestAccess) uint64_t rates[kDecodeMostPairs];
};

template <class T, class Kind>
struct DecodeKernel {
  static constexpr int kWidth = kDecodeWidth;
  static constexpr int kHeads = kDecodeHeads;
  using Parameters = DecodeParameters;
  using Data = Share<T, kWidth>;
  using Values = float[2 * kWidth];
  static constexpr bool kFused = Kind::kFused;
  static constexpr uint32_t kMostThreads = kDecodeThreads;
  static constexpr uint32_t kLeastBlocks = 1;

  struct Registers {
    uint32_t operand;
    uint32_t first_head;
    int32_t heads;  // not positive: the thread has no data
    T* out[kHeads];
    Data data[kHeads];
    Data weights;
    float squares[kHeads];
    int64_t position;
    core::IndexWords slot;
    bool has_turns;  // its position is in the table
    core::Coefficients<float> turns[kWidth];
    DecodeCall::OperandStages stages;
  };

  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& parameters, Block& block) {
    block.last_phase(
        [&](const Where& where, Registers& own) { start(parameters, block, where, own); });
    if (kFused && parameters.call.has_norm) {
      block.last_phase([&](const Where&, Registers& own) {
        ROPEKIT_UNROLL
        for (int32_t head = 0; head < kHeads; ++head) {
          own.squares[head] = sum_of_squares(own.data[head], Kind::kInterleaved);
        }
      });
      block.template add_along_x<kHeads>([](Registers& own) { return own.squares; });
    }
    block.last_phase([&](const Where& where, Registers& own) {
      if (own.heads > 0) finish(parameters, where, own);
    });
  }

 private:
  ROPEKIT_INLINE static Spots spots_of(const DecodeCall& call, const Where& where) {
    if (Kind::kInterleaved) return {where.thread.x * 2 * kWidth, kWidth, true};
    return {where.thread.x * kWidth, call.half_window, true};
  }

  template <class Block>
  ROPEKIT_INLINE static void start(const Parameters& parameters, const Block& block,
                                   const Where& where, Registers& own) {
    const DecodeCall& call = parameters.call;
    const uint32_t token = where.block.x;
    const Spots spots = spots_of(call, where);
    Packet<uint64_t, kWidth> rates{};
    if (Kind::kTableFree) {
      rates =
          read_by_lane(reinterpret_cast<const decltype(rates)*>(parameters.rates) + where.thread.x);
    }
    own.first_head = (where.block.y * where.block_size.y + where.thread.y) * kHeads;
    own.operand = kFused && own.first_head >= call.first_head_of_v ? core::kV
                  : own.first_head >= call.first_head_of_k         ? core::kK
                                                                   : core::kQ;
    const DecodeCall::Operand operand = call.operands[own.operand];
    if (kFused) own.stages = call.stages[own.operand];
    own.heads = static_cast<int32_t>(call.end_heads[own.operand] - own.first_head);
    const T* in[kHeads];
    ROPEKIT_UNROLL
    for (uint32_t head = 0; head < kHeads; ++head) {
      in[head] = core::opaque(operand.in.at<T>(token, own.first_head + head) + spots.first);
      own.out[head] = core::opaque(operand.out.at<T>(token, own.first_head + head) + spots.first);
    }

    block.wait_for_earlier_kernels();
    const core::IndexWords given = call.positions.read(token);
    if (kFused) own.slot = call.slots.read(token);
    ROPEKIT_UNROLL
    for (int32_t head = 0; head < kHeads; ++head) {
      own.data[head] = head < own.heads ? Data::load(in[head], 1, spots.from_first()) : Data{};
    }
    if (kFused && own.stages.weight != 0) {
      own.weights = Data::load(Strided{own.stages.weight}.at<T>(0, 0), 1, spots);
    }

    own.position =
        core::wrapping_sum(call.positions.value(given),
                           core::wrapping_sum(call.offset, int64_t{token} * call.position_step));
    own.has_turns = Kind::kTableFree || static_cast<uint64_t>(own.position) < call.tables.rows;
    if constexpr (Kind::kTableFree) {
      find_turns(call, rates, own);
    } else if (own.has_turns) {
      sizeof(T) == 4 || call.tables.are_float32 ? read_turns<float>(call.tables, where, own)
                                                : read_turns<T>(call.tables, where, own);
    }
  }

  ROPEKIT_INLINE static void find_turns(const DecodeCall& call,
                                        const Packet<uint64_t, kWidth>& rates, Registers& own) {
    ROPEKIT_UNROLL
    for (int pair = 0; pair < kWidth; ++pair) {
      const core::Turn<float> unit =
          core::turn_by_phase(core::phase_at(own.position, rates.words[pair]), sizeof(T) == 2);
      const core::Turn<float> turn{unit.cos * call.cos_factor, unit.sin * call.sin_factor};
      own.turns[pair] = core::coefficients(turn, turn, false);
    }
  }

  template <class Entry>
  ROPEKIT_INLINE static void read_turns(const DecodeCall::Tables& tables, const Where& where,
                                        Registers& own) {
    const bool adjacent = Kind::kInterleaved && tables.pair_step == 2;
    const Spots spots{where.thread.x * kWidth * (adjacent ? 2 : 1), tables.gap, true};
    const auto read = [&](const Strided& table, Values& values) {
      const Entry* row = table.at<Entry>(where.block.x, static_cast<uint32_t>(own.position));
      Share<Entry, kWidth>::load(row, 1, spots).unpack(values);
    };
    Values cos;
    Values sin;
    read(tables.cos, cos);
    read(tables.sin, sin);
    ROPEKIT_UNROLL
    for (int pair = 0; pair < kWidth; ++pair) {
      const auto [u_cos, v_cos] = pair_of(cos, pair, adjacent);
      const auto [u_sin, v_sin] = pair_of(sin, pair, adjacent);
      own.turns[pair] = core::coefficients<float>({u_cos, u_sin}, {v_cos, v_sin}, tables.adjoint);
    }
  }

  ROPEKIT_INLINE static void finish(const Parameters& parameters, const Where& where,
                                    Registers& own) {
    const DecodeCall& call = parameters.call;
    // The rules of core::usable_slot, unfolded so that no fault's code precedes the stores.
    const bool has_slot = kFused && call.slots.base != 0;
    const int64_t slot = has_slot ? call.slots.value(own.slot) : 0;
    const bool has_room = static_cast<uint64_t>(slot) < call.slot_count;
    const bool changes = own.has_turns && slot >= 0;
    const bool is_cached = has_slot && has_room && changes && own.operand != core::kQ;
    const bool has_result = !kFused || own.operand != core::kV;
    const Spots spots = spots_of(call, where);
    const core::Token cached_at = core::page_and_row(call.page_size, slot);
    Strided page = own.stages.cache;
    page.base += cached_at.outer * own.stages.page_stride;

    Values values[kHeads];
    ROPEKIT_UNROLL
    for (int32_t head = 0; head < kHeads; ++head) {
      Data result = own.data[head];
      result.unpack(values[head]);
      if (has_result && changes) {
        transform(call, own, head, values[head]);
        result = Data::pack(values[head]);
      }
      if (head >= own.heads) continue;
      if (has_result) result.store(own.out[head], 1, spots.from_first());
      if (is_cached && !call.caches_convert) {
        result.store(page.at<T>(cached_at.inner, own.first_head + head), 1, spots);
      }
    }

    // The GPU's compiler lays code out in source order, so what is rare comes last.
    if (is_cached && call.caches_convert) {
      const uint32_t first =
          own.first_head - (has_result ? call.first_head_of_k : call.first_head_of_v);
      ROPEKIT_UNROLL
      for (int32_t head = 0; head < kHeads; ++head) {
        if (head >= own.heads) break;
        write_cache<kWidth>(parameters.caches[own.operand], cached_at, first + head, spots,
                            values[head]);
      }
    }
    if ((where.thread.x | own.first_head) != 0 || slot < 0) return;
    using Fault = core::Fault;
    if (!own.has_turns) {
      parameters.faults->record(
          {Fault::Kind::position, where.block.x, own.position, call.tables.rows});
    } else if (has_slot && !has_room) {
      parameters.faults->record({Fault::Kind::slot, where.block.x, slot, call.slot_count});
    }
  }

  ROPEKIT_INLINE static void transform(const DecodeCall& call, const Registers& own, int32_t head,
                                       Values& values) {
    if (kFused && call.has_norm) {
      Values weights;
      own.weights.unpack(weights);
      normalise(values, weights, call.weight_offset, call.root.scale(own.squares[head]));
    }
    const core::Window window{.reads_adjacent = Kind::kInterleaved,
                              .writes_adjacent = Kind::kInterleaved,
                              .eager = !Kind::kTableFree && !kFused && call.tables.eager};
    turn_unit<T>(
        window, [&](int pair) { return own.turns[pair]; }, values);
  }
};

}  // namespace ropekit::cuda
