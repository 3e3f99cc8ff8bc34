// The rotations of a few tokens, in a buffer that stays in the L1 cache.
#pragma once

#include "core/angles.hpp"
#include "cpu/plan.hpp"
#include "cpu/vector/rows.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Calls body(block, pairs) for the part of `range` in each block of the window.
template <class Body>
ROPEKIT_INLINE void for_blocks(const core::Window& window, Range range, const Body& body) {
  for (uint32_t block = window.block_pairs.quotient(range.begin); range.begin < range.end;
       ++block) {
    const uint32_t end = core::min(range.end, (block + 1) * window.block_pairs.divisor);
    body(block, Range{range.begin, end});
    range.begin = end;
  }
}

// One pair's place in a RotationBuffer. The four entries of its matrix lie a constant distance
// apart, so one register addresses them all.
template <class Real>
struct RotationCursor {
  static constexpr uint32_t kCapacity = Plan::kBufferedPairs;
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

  // A Value is a Real or a vector of them.
  template <class Value>
  ROPEKIT_INLINE void put(const device::Rotation<Value>& values) const {
    put_at(0, values.x_from_x);
    put_at(kApart, values.x_from_y);
    put_at(2 * kApart, values.y_from_y);
    put_at(3 * kApart, values.y_from_x);
  }
  ROPEKIT_INLINE void put_at(size_t index, Real value) const { first[index] = value; }
  ROPEKIT_INLINE void put_at(size_t index, Vector<Real> values) const {
    store(first + index, kLanes<Real>, values);
  }
};

template <class Real>
class RotationBuffer {
 public:
  static constexpr uint32_t kCapacity = RotationCursor<Real>::kCapacity;

  explicit RotationBuffer(const core::Job& job) {
    if (job.problem.uses(core::kTables)) return;
    const uint32_t pairs = job.problem.window.pairs;
    if (pairs > 0)
      std::memset(words_ + padded(pairs) - kLanes<Real>, 0, kLanes<Real> * sizeof *words_);
    std::memcpy(words_, job.frequencies.words, pairs * sizeof *words_);
  }

  // Up to a whole number of vectors.
  ROPEKIT_INLINE static size_t padded(size_t pairs) {
    return core::ceil_div<size_t>(pairs, kLanes<Real>) * kLanes<Real>;
  }

  // Puts the rotations of `pairs`, for one token and head, at index `at` and on.
  [[gnu::noinline]] void fill(const core::Job& job, const core::TokenInfo& info, uint32_t head,
                              Range pairs, uint32_t at) {
    if (!job.problem.uses(core::kTables)) return from_frequencies(job, info, at);
    for_blocks(job.problem.window, pairs, [&](uint32_t, Range part) {
      from_tables(job.problem, core::table_cell<core::AnyPath>(job.problem, info, head, part.begin),
                  part.size(), at + part.begin - pairs.begin);
    });
  }

  [[nodiscard]] ROPEKIT_INLINE RotationCursor<Real> cursor(size_t at) { return {entries_ + at}; }

 private:
  using Angles = device::CosSin<Vector<Real>>;

  // The loops over pairs are left to the compiler to vectorise, so that a GPU shares their bodies.
  void from_frequencies(const core::Job& job, const core::TokenInfo& info, uint32_t at) {
    const core::ProblemSettings problem = job.problem;  // a copy, which no store can change
    const auto lookup = core::lookup(job.problem);
    const size_t count = padded(problem.window.pairs);
    const auto for_pairs = [&](const auto& angle_of) ROPEKIT_INLINE_LAMBDA {
      for (size_t pair = 0; pair < count; ++pair)
        cursor(at + pair).put(device::rotation_by(angle_of(pair)));
    };

    if (core::needs_radians<core::AnyPath, Real>(problem)) {
      double at_pair[core::kMaxPairs];
      spread(job, at_pair, [&](uint32_t axis) { return lookup.real_position(info, axis); });
      for_pairs([&](size_t pair) ROPEKIT_INLINE_LAMBDA {
        return core::cos_sin_from_radians<Real>(problem, at_pair[pair], words_[pair]);
      });
    } else if constexpr (std::is_same_v<Real, float>) {
      const auto angle_at = [&](int64_t position, size_t pair) ROPEKIT_INLINE_LAMBDA {
        return core::cos_sin_from_turns<core::FastPath<0>>(problem, position, words_[pair]);
      };
      if (!job.problem.uses(core::kAxes)) {
        const int64_t position = info.position;
        return for_pairs([&](size_t pair)
                             ROPEKIT_INLINE_LAMBDA { return angle_at(position, pair); });
      }
      int64_t at_pair[core::kMaxPairs];
      spread(job, at_pair, [&](uint32_t axis) { return lookup.position(info, axis); });
      for_pairs([&](size_t pair) ROPEKIT_INLINE_LAMBDA { return angle_at(at_pair[pair], pair); });
    }
  }

  // Gives each pair the position of its axis.
  template <class Position, class PositionOn>
  ROPEKIT_INLINE static void spread(const core::Job& job, Position* at_pair,
                                    const PositionOn& position_on) {
    const core::Problem& problem = job.problem;
    Position at_axis[core::kMaxAxes] = {position_on(0)};
    for (size_t pair = 0; pair < padded(problem.window.pairs); ++pair) at_pair[pair] = at_axis[0];
    if (!problem.uses(core::kAxes)) return;
    for (int32_t axis = 1; axis < problem.positions.axis_count; ++axis)
      at_axis[axis] = position_on(axis);
    for (uint32_t pair = 0; pair < problem.window.pairs; ++pair)
      at_pair[pair] = at_axis[job.frequencies.axis_of(pair)];
  }

  // `pairs` pairs of one block, from that of `cell` on.
  [[gnu::noinline]] void from_tables(const core::Problem& problem, const core::TableCell& cell,
                                     uint32_t pairs, uint32_t at) {
    const core::ProblemSettings settings = problem;  // a copy, which no store can change
    const core::TableColumns& columns = settings.columns;
    const auto& table = problem.tables[cell.axis];
    // read(column, count) gives the Angles of `count` pairs.
    const auto put = [&](size_t pair, uint32_t count, const auto& read) ROPEKIT_INLINE_LAMBDA {
      const size_t column = cell.column + pair * columns.pair_step;
      const Angles of_x = read(column, count);
      const Angles of_y =
          columns.partner_step == 0 ? of_x : read(column + columns.partner_step, count);
      cursor(at + pair).put(core::table_rotation<core::AnyPath>(settings, of_x, of_y));
    };
    const auto reader_of = [&]<class Row>(Row) ROPEKIT_INLINE_LAMBDA {
      return [cos = Row::at(cell.cos_row, table.cos.dtype, table.cos.channel),
              sin = Row::at(cell.sin_row, table.sin.dtype, table.sin.channel),
              step = columns.pair_step](size_t column, uint32_t count) ROPEKIT_INLINE_LAMBDA {
        return Angles{read_columns(cos, column, step, count),
                      read_columns(sin, column, step, count)};
      };
    };

    const bool has_radians = problem.uses(core::kAngleTables);
    const bool is_dense = with_vector_type<Real>(table.cos.dtype, [&]<class T>(T) {
      if (has_radians || pairs < kLanes<Real> || table.cos.channel != sizeof(T) ||
          table.sin.channel != sizeof(T)) {
        return false;
      }
      const auto read = reader_of(DenseRow<T>{});
      for_whole_vectors<Real>(pairs, [&](size_t pair, uint32_t count)
                                         ROPEKIT_INLINE_LAMBDA { put(pair, count, read); });
      return true;
    });
    if (is_dense) return;
    const auto read_any = [&](size_t column, uint32_t count) {
      if (!has_radians) return reader_of(AnyRow<Real>{})(column, count);
      return from_radians(columns, table.cos,
                          cell.cos_row + static_cast<int64_t>(column) * table.cos.channel, count);
    };
    for (uint32_t pair = 0; pair < pairs; pair += kLanes<Real>)
      put(pair, core::min(pairs - pair, kLanes<Real>), read_any);
  }

  // `step` is 1 or 2. Two loads give every other column faster than a gather.
  template <class Row>
  ROPEKIT_INLINE static Vector<Real> read_columns(const Row& row, size_t first, uint32_t step,
                                                  uint32_t count) {
    if (step == 1) return row.read(first, count);
    // The second starts on the last column of the first, so it ends on the last that is wanted.
    constexpr uint32_t kShared = kLanes<Real> - 1;
    const uint32_t width = 2 * count - 1;
    return even_then_odd(
        row.read(first, core::min(width, kLanes<Real>)),
        width > kShared ? row.read(first + kShared, width - kShared) : Vector<Real>{},
        kEachLane<Vector<Real>>);
  }

  [[gnu::noinline]] static Angles from_radians(const core::TableColumns& columns,
                                               const core::View& table, const char* first,
                                               uint32_t count) {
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

  // The Job's, and then zeros up to a whole vector, so that no pair is left to a scalar loop.
  alignas(kVectorBytes) uint64_t words_[core::kMaxPairs];
  alignas(kVectorBytes) Real entries_[4 * RotationCursor<Real>::kApart];
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
