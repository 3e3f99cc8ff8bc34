// The rotations of a few tokens, in a buffer that stays in the L1 cache.
#pragma once

#include "core/angles.hpp"
#include "cpu/vector/rows.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

struct PairRange {
  uint32_t begin;
  uint32_t end;
};

// Calls body(block, pairs) for the part of `range` in each block of the window.
template <class Body>
ROPEKIT_INLINE void for_blocks(const core::Window& window, PairRange range, const Body& body) {
  for (uint32_t block = window.block_pairs.quotient(range.begin); range.begin < range.end;
       ++block) {
    const uint32_t end = core::min(range.end, (block + 1) * window.block_pairs.divisor);
    body(block, PairRange{range.begin, end});
    range.begin = end;
  }
}

// One pair's place in a RotationBuffer. The four entries of its matrix lie a constant distance
// apart, so one register addresses them all.
template <class Real>
struct RotationCursor {
  static constexpr uint32_t kCapacity = 1024;  // pairs
  // The spare vector lets whole vectors be written, and staggers the arrays in the cache's sets.
  static constexpr size_t kApart = kCapacity + kLanes<Real>;
  Real* first;

  ROPEKIT_INLINE void advance(uint32_t pairs) { first += pairs; }

  [[nodiscard]] ROPEKIT_INLINE device::Rotation<Vector<Real>> get(size_t pair,
                                                                  uint32_t count) const {
    const Real* at = first + pair;
    return {load(at, count), load(at + kApart, count), load(at + 2 * kApart, count),
            load(at + 3 * kApart, count)};
  }

  ROPEKIT_INLINE void put(const device::Rotation<Vector<Real>>& values) const {
    store(first, kLanes<Real>, values.x_from_x);
    store(first + kApart, kLanes<Real>, values.x_from_y);
    store(first + 2 * kApart, kLanes<Real>, values.y_from_y);
    store(first + 3 * kApart, kLanes<Real>, values.y_from_x);
  }
};

template <class Real>
class RotationBuffer {
 public:
  static constexpr uint32_t kCapacity = RotationCursor<Real>::kCapacity;

  // Puts the rotations of `pairs`, for one token and head, at index `at` and on.
  [[gnu::noinline]] void fill(const core::Job& job, const core::TokenInfo& info, uint32_t head,
                              PairRange pairs, uint32_t at) {
    if (!job.problem.uses(core::kTables)) return from_frequencies(job, info, at);
    for_blocks(job.problem.window, pairs, [&](uint32_t, PairRange part) {
      for_vectors<Real>(part.begin, part.end, [&](uint32_t pair, uint32_t count) {
        from_tables(job.problem, core::table_cell<core::AnyPath>(job.problem, info, head, pair),
                    count, at + pair - pairs.begin);
      });
    });
  }

  [[nodiscard]] ROPEKIT_INLINE RotationCursor<Real> cursor(size_t at) { return {entries_ + at}; }

 private:
  using Angles = device::CosSin<Vector<Real>>;

  // The loops over pairs are left to the compiler to vectorise, so that a GPU shares their bodies.
  void from_frequencies(const core::Job& job, const core::TokenInfo& info, uint32_t at) {
    const core::ProblemSettings problem = job.problem;  // a copy, which no store can change
    const auto lookup = core::lookup(job.problem);
    const uint64_t* words = job.frequencies.words;
    Real cos[core::kMaxPairs];
    Real sin[core::kMaxPairs];
    const auto keep = [&](size_t pair, const device::CosSin<Real>& angle) {
      cos[pair] = angle.cos;
      sin[pair] = angle.sin;
    };

    if (core::needs_radians<core::AnyPath, Real>(problem)) {
      double at_pair[core::kMaxPairs];
      spread(job, at_pair, [&](uint32_t axis) { return lookup.real_position(info, axis); });
      for (size_t pair = 0; pair < problem.window.pairs; ++pair) {
        keep(pair, core::cos_sin_from_radians<Real>(problem, at_pair[pair], words[pair]));
      }
    } else if constexpr (std::is_same_v<Real, float>) {
      int64_t at_pair[core::kMaxPairs];
      spread(job, at_pair, [&](uint32_t axis) { return lookup.position(info, axis); });
      for (size_t pair = 0; pair < problem.window.pairs; ++pair) {
        keep(pair,
             core::cos_sin_from_turns<core::FastPath<0>>(problem, at_pair[pair], words[pair]));
      }
    }
    for_vectors<Real>(0, problem.window.pairs, [&](uint32_t pair, uint32_t count) {
      cursor(at + pair).put(
          device::rotation_by(Angles{load(cos + pair, count), load(sin + pair, count)}));
    });
  }

  // Gives each pair the position of its axis.
  template <class Position, class PositionOn>
  ROPEKIT_INLINE static void spread(const core::Job& job, Position* at_pair,
                                    const PositionOn& position_on) {
    const core::Problem& problem = job.problem;
    Position at_axis[core::kMaxAxes] = {position_on(0)};
    if (!problem.uses(core::kAxes)) {
      for (size_t pair = 0; pair < problem.window.pairs; ++pair) at_pair[pair] = at_axis[0];
      return;
    }
    for (int32_t axis = 1; axis < problem.positions.axis_count; ++axis)
      at_axis[axis] = position_on(axis);
    for (uint32_t pair = 0; pair < problem.window.pairs; ++pair)
      at_pair[pair] = at_axis[job.frequencies.axis_of(pair)];
  }

  [[gnu::noinline]] void from_tables(const core::Problem& problem, const core::TableCell& cell,
                                     uint32_t count, uint32_t at) {
    const auto& table = problem.tables[cell.axis];
    const core::TableColumns& columns = problem.columns;
    const auto angles_from = [&](uint32_t column) -> Angles {
      const char* cos = cell.cos_row + column * table.cos.channel;
      const char* sin = cell.sin_row + column * table.sin.channel;
      if (problem.uses(core::kAngleTables)) return from_radians(columns, table.cos, cos, count);
      return {read(columns, table.cos, cos, count), read(columns, table.sin, sin, count)};
    };
    const Angles of_x = angles_from(cell.column);
    const Angles of_y =
        columns.partner_step == 0 ? of_x : angles_from(cell.column + columns.partner_step);
    cursor(at).put(core::table_rotation<core::AnyPath>(problem, of_x, of_y));
  }

  ROPEKIT_INLINE static Vector<Real> read(const core::TableColumns& columns,
                                          const core::View& table, const char* first,
                                          uint32_t count) {
    const auto row = AnyRow<Real>::at(first, table.dtype, table.channel);
    if (columns.pair_step == 1) return row.read(0, count);
    // Every other column, which two whole vectors give faster than a gather.
    const uint32_t width = 2 * count - 1;
    Vector<Real> even = row.read(0, core::min(width, kLanes<Real>));
    Vector<Real> odd{};
    if (width > kLanes<Real>) odd = row.read(kLanes<Real>, width - kLanes<Real>);
    unzip(even, odd, kEachLane<Vector<Real>>);
    return even;
  }

  static Angles from_radians(const core::TableColumns& columns, const core::View& table,
                             const char* first, uint32_t count) {
    double radians[kLanes<Real>] = {};
    for (uint32_t i = 0; i < count; ++i)
      radians[i] =
          core::read_real<double>(first + table.channel * columns.pair_step * i, table.dtype);
    Real cos[kLanes<Real>];
    Real sin[kLanes<Real>];
    for (uint32_t i = 0; i < kLanes<Real>; ++i) {
      const device::CosSin<Real> angle = device::cos_sin_of_angle<Real>(radians[i]);
      cos[i] = angle.cos;
      sin[i] = angle.sin;
    }
    return {load(cos, kLanes<Real>), load(sin, kLanes<Real>)};
  }

  alignas(kVectorBytes) Real entries_[4 * RotationCursor<Real>::kApart];
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
