// A thread's place in the Tiling of plan.hpp.
#pragma once

#include "cuda/fault_record.hpp"
#include "cuda/packet.hpp"
#include "cuda/plan.hpp"

namespace ropekit::cuda {

// What every kernel is given. It travels by value, so a captured graph needs nothing to stay alive.
struct Parameters {
  Tiling tiling;
  core::Problem problem;
  FaultRecord* faults;
  core::Stages stages;
  core::Frequencies frequencies;
};

// CUDA's built-in indices, and the block's shared memory.
struct Where {
  Dim3 thread;
  Dim3 block;
  Dim3 block_size;
  Dim3 grid_size;
  char* shared;

  template <class T>
  [[nodiscard]] ROPEKIT_INLINE T* shared_at(uint32_t bytes) const {
    return reinterpret_cast<T*>(shared + bytes);
  }
};

// Which part of its share a block is working on. All zero unless the Tiling has steps.
struct Step {
  uint32_t unit = 0;
  uint32_t row = 0;

  [[nodiscard]] ROPEKIT_INLINE bool is_first() const { return (unit | row) == 0; }
  // Returns false after the last step.
  ROPEKIT_INLINE bool advance(const Tiling& tiling) {
    if (++unit < tiling.unit_steps) return true;
    unit = 0;
    return ++row < tiling.row_steps;
  }
};

struct Seat {
  uint32_t unit;
  uint32_t operand;
  uint32_t first_head;
  uint32_t heads;  // 0: the thread has no data
  bool turns;      // its unit lies in the window
  Spots in;
  Spots out;
};

template <int kWidth>
ROPEKIT_INLINE Spots turning_spots(const Tiling& tiling, const core::Operand& operand,
                                   uint32_t unit, bool split) {
  const uint32_t first =
      split ? unit * kWidth + tiling.block_units.quotient(unit) * tiling.split_distance
            : unit * 2 * kWidth;
  const uint32_t second = first + (split ? tiling.split_distance : kWidth);
  // Interleaved data may have an odd number of packets.
  return {static_cast<int32_t>(operand.window_start + first),
          second < operand.window_width ? static_cast<int32_t>(operand.window_start + second)
                                        : Spots::kAbsent};
}

// Numbers the packets before and after the window, and gives a unit one from each half of them.
template <int kWidth>
ROPEKIT_INLINE Spots other_spots(const core::Operand& operand, uint32_t packets, uint32_t unit) {
  const auto channel = [&](uint32_t packet) {
    const uint32_t at = packet * kWidth;
    return static_cast<int32_t>(at < operand.window_start ? at : at + operand.window_width);
  };
  const uint32_t units = (packets + 1) / 2;
  return {unit < units ? channel(unit) : Spots::kAbsent,
          unit + units < packets ? channel(unit + units) : Spots::kAbsent};
}

template <int kWidth, bool kFused>
ROPEKIT_INLINE Seat find_seat(const Parameters& call, const Where& where, Step step) {
  const Tiling& tiling = call.tiling;
  const uint32_t row_block = kFused ? where.block.y * tiling.row_steps + step.row : where.block.y;
  const uint32_t row = row_block * where.block_size.y + where.thread.y;

  Seat seat;
  seat.unit = (where.block.z + step.unit) * where.block_size.x + where.thread.x;
  seat.operand = row >= tiling.operands[core::kK].first_row ? core::kK : core::kQ;
  if (kFused && row >= tiling.operands[core::kV].first_row) seat.operand = core::kV;
  const core::Operand& operand = call.problem.operands[seat.operand];
  const auto& cut = tiling.operands[seat.operand];
  seat.first_head = (row - cut.first_row) * tiling.heads_per_thread;
  seat.heads = seat.first_head < operand.heads
                   ? core::least(operand.heads - seat.first_head, tiling.heads_per_thread)
                   : 0;

  const uint32_t turning_units = kFused && seat.operand == core::kV ? 0 : tiling.turning_units;
  seat.turns = seat.unit < turning_units;
  if (core::rarely(!seat.turns)) {
    seat.in = seat.out = other_spots<kWidth>(operand, cut.other_packets, seat.unit - turning_units);
    if (seat.in.first == Spots::kAbsent) seat.heads = 0;
  } else {
    seat.in = turning_spots<kWidth>(tiling, operand, seat.unit, tiling.reads_split);
    seat.out = turning_spots<kWidth>(tiling, operand, seat.unit, tiling.writes_split);
  }
  return seat;
}

}  // namespace ropekit::cuda
