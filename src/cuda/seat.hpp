// A thread's place in the Tiling of plan.hpp.
#pragma once

#include "cuda/call.hpp"
#include "cuda/packet.hpp"
#include "cuda/plan.hpp"

namespace ropekit::cuda {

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
  int32_t heads;  // not positive: the thread has no data
  bool turns;     // its unit lies in the window
  Spots in;
  Spots out;
};

ROPEKIT_INLINE uint32_t row_block_of(const Tiling& tiling, Dim3 block) {
  return block.y + tiling.row_blocks_along_x.remainder(block.x);
}

ROPEKIT_INLINE uint32_t unit_of(const Tiling& tiling, const Where& where, Step step) {
  return where.thread.x + (tiling.regular ? 0 : (where.block.z + step.unit) * where.block_size.x);
}

// A unit's packets are neighbours where its partners are, and otherwise half a block apart.
template <int kWidth>
ROPEKIT_INLINE Spots turning_spots(const Tiling& tiling, const core::Window& window, uint32_t start,
                                   uint32_t unit, bool adjacent) {
  if (adjacent) return {start + unit * 2 * kWidth, kWidth, true};
  const uint32_t block = window.has_blocks ? tiling.block_units.quotient(unit) : 0;
  const uint32_t first = start + unit * kWidth + block * window.block_pairs.divisor;
  return {first, window.block_pairs.divisor, true};
}

// Numbers the packets before and after the window, and gives a unit one from each half of them.
template <int kWidth>
ROPEKIT_INLINE Spots other_spots(const core::Operand& operand, uint32_t packets, uint32_t unit) {
  const auto channel = [&](uint32_t packet) {
    const uint32_t at = packet * kWidth;
    return at < operand.window_start ? at : at + operand.window_width;
  };
  const uint32_t second = unit + (packets + 1) / 2;
  return {channel(unit), channel(second) - channel(unit), second < packets};
}

template <bool kMayBeV>
ROPEKIT_INLINE uint32_t operand_of_row(const Tiling& tiling, uint32_t row) {
  if (kMayBeV && row >= tiling.first_row[core::kV]) return core::kV;
  return row >= tiling.first_row[core::kK] ? core::kK : core::kQ;
}

template <int kWidth, class Call>
ROPEKIT_INLINE Seat find_seat(const Call& call, const Where& where, Step step) {
  const Tiling& tiling = call.tiling;
  const uint32_t first_block = row_block_of(tiling, where.block);
  const uint32_t row_block = Call::kFused ? first_block * tiling.row_steps + step.row : first_block;
  const uint32_t row = row_block * tiling.block_rows + where.thread.y;

  Seat seat;
  seat.unit = unit_of(tiling, where, step);
  seat.operand = operand_of_row<Call::kFused>(tiling, row);
  const bool in_k = seat.operand == core::kK;
  const bool in_v = seat.operand == core::kV;
  const core::Operand& operand = call.operand(seat.operand);
  const uint32_t first_row = in_v   ? tiling.first_row[core::kV]
                             : in_k ? tiling.first_row[core::kK]
                                    : 0;
  seat.first_head = (row - first_row) * tiling.heads_per_thread;
  seat.heads = core::least(static_cast<int32_t>(operand.heads - seat.first_head),
                           static_cast<int32_t>(tiling.heads_per_thread));
  seat.turns = !in_v && (tiling.regular || seat.unit < tiling.turning_units);

  const core::Window& window = call.problem.window;
  if (tiling.regular || seat.turns) {
    const uint32_t start = operand.window_start;
    seat.in = turning_spots<kWidth>(tiling, window, start, seat.unit, window.reads_adjacent);
    seat.out = turning_spots<kWidth>(tiling, window, start, seat.unit, window.writes_adjacent);
    if (in_v) seat.out = seat.in;
    if (Call::kFused && seat.unit >= tiling.turning_units) seat.heads = 0;
  } else {
    const uint32_t packets = call.raw.tiling.other_packets[seat.operand];
    const uint32_t unit = seat.unit - (in_v ? 0 : tiling.turning_units);
    seat.in = seat.out = other_spots<kWidth>(operand, packets, unit);
    if (2 * unit >= packets) seat.heads = 0;
  }
  return seat;
}

}  // namespace ropekit::cuda
