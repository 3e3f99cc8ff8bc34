// Stage one on the CPU: the coefficients of a few tokens, in a buffer that stays in the L1 cache.
#pragma once

#include "core/pairs.hpp"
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
    const uint32_t end = core::least(range.end, (block + 1) * window.block_pairs.divisor);
    body(block, PairRange{range.begin, end});
    range.begin = end;
  }
}

// One pair's place in a CoefficientBuffer. The four coefficients lie a constant distance apart, so
// one register addresses them all.
template <class Real>
struct CoefficientCursor {
  static constexpr uint32_t kCapacity = 1024;  // pairs
  // The spare vector lets whole vectors be written, and staggers the arrays in the cache's sets.
  static constexpr size_t kApart = kCapacity + kLanes<Real>;
  Real* first;

  ROPEKIT_INLINE void advance(uint32_t pairs) { first += pairs; }

  [[nodiscard]] ROPEKIT_INLINE core::Coefficients<Vector<Real>> get(size_t pair,
                                                                    uint32_t count) const {
    const Real* at = first + pair;
    return {load(at, count), load(at + kApart, count), load(at + 2 * kApart, count),
            load(at + 3 * kApart, count)};
  }

  ROPEKIT_INLINE void put(const core::Coefficients<Vector<Real>>& values) const {
    store(first, kLanes<Real>, values.p_from_p);
    store(first + kApart, kLanes<Real>, values.p_from_q);
    store(first + 2 * kApart, kLanes<Real>, values.q_from_q);
    store(first + 3 * kApart, kLanes<Real>, values.q_from_p);
  }
};

template <class Real>
class CoefficientBuffer {
 public:
  static constexpr uint32_t kCapacity = CoefficientCursor<Real>::kCapacity;

  // Puts the coefficients of `pairs`, for one token, at index `at` and on.
  [[gnu::noinline]] void fill(const core::Job& job, const core::Place& place, PairRange pairs,
                              uint32_t at) {
    if (job.problem.source == core::Source::frequencies) return from_frequencies(job, place, at);
    for_blocks(job.problem.window, pairs, [&](uint32_t, PairRange part) {
      for_vectors<Real>(part.begin, part.end, [&](uint32_t pair, uint32_t count) {
        from_tables(job.problem, core::table_cell(job.problem, place, pair), count,
                    at + pair - pairs.begin);
      });
    });
  }

  [[nodiscard]] ROPEKIT_INLINE CoefficientCursor<Real> cursor(size_t at) { return {entries_ + at}; }

 private:
  using Turns = core::Turn<Vector<Real>>;

  // The loops over pairs are left to the compiler to vectorise, so that a GPU shares their bodies.
  void from_frequencies(const core::Job& job, const core::Place& place, uint32_t at) {
    const core::Problem& problem = job.problem;
    const core::Positions& positions = problem.positions;
    const uint64_t* rates = job.frequencies.rates;
    const uint32_t pairs = problem.window.pairs;
    const double amplitude = problem.amplitude;
    Real cos[core::kMaxPairs];
    Real sin[core::kMaxPairs];
    const auto keep = [&](size_t pair, const core::Turn<Real>& turn) {
      const core::Turn<Real> scaled = core::amplified(turn, amplitude);
      cos[pair] = scaled.cos;
      sin[pair] = scaled.sin;
    };

    if (core::rates_are_radians(std::is_same_v<Real, double>, positions)) {
      double at_pair[core::kMaxPairs];
      spread(job, at_pair,
             [&](uint32_t axis) { return core::real_position(positions, place, axis); });
      for (size_t pair = 0; pair < pairs; ++pair) {
        keep(pair, core::turn_by_angle<Real>(at_pair[pair] * core::bit_cast<double>(rates[pair])));
      }
    } else if constexpr (std::is_same_v<Real, float>) {
      int64_t at_pair[core::kMaxPairs];
      spread(job, at_pair,
             [&](uint32_t axis) { return core::whole_position(positions, place, axis); });
      for (size_t pair = 0; pair < pairs; ++pair) {
        keep(pair, core::turn_by_phase(core::phase_at(at_pair[pair], rates[pair])));
      }
    }
    for_vectors<Real>(0, pairs, [&](uint32_t pair, uint32_t count) {
      const Turns turn{load(cos + pair, count), load(sin + pair, count)};
      cursor(at + pair).put(core::coefficients(turn, turn, problem.window.adjoint));
    });
  }

  // Gives each pair the position of its axis.
  template <class Position, class Lookup>
  ROPEKIT_INLINE static void spread(const core::Job& job, Position* at_pair, const Lookup& lookup) {
    const core::Problem& problem = job.problem;
    Position at_axis[core::kMaxAxes] = {lookup(0)};
    if (problem.positions.axis_stride == 0) {
      for (size_t pair = 0; pair < problem.window.pairs; ++pair) at_pair[pair] = at_axis[0];
      return;
    }
    for (int32_t axis = 1; axis < problem.positions.axis_count; ++axis) {
      at_axis[axis] = lookup(axis);
    }
    for (size_t pair = 0; pair < problem.window.pairs; ++pair) {
      at_pair[pair] = at_axis[job.frequencies.axis_of_pair[pair]];
    }
  }

  [[gnu::noinline]] void from_tables(const core::Problem& problem, const core::TableCell& cell,
                                     uint32_t count, uint32_t at) {
    const core::Tables& tables = problem.tables;
    const auto& table = tables.of_axis[cell.axis];
    const auto turns = [&](uint32_t column) -> Turns {
      const int64_t cos = cell.cos + column * table.cos.column;
      const int64_t sin = cell.sin + column * table.sin.column;
      if (problem.source == core::Source::angles) return from_angles(tables, table.cos, cos, count);
      return {read(tables, table.cos, cos, count), read(tables, table.sin, sin, count)};
    };
    const Turns u = turns(0);
    const Turns v = tables.partner_step == 0 ? u : turns(tables.partner_step);
    cursor(at).put(core::coefficients(u, v, problem.window.adjoint));
  }

  ROPEKIT_INLINE static Vector<Real> read(const core::Tables& tables, const core::Table& table,
                                          int64_t first, uint32_t count) {
    const AnyRow<Real> row{const_cast<void*>(table.data), tables.dtype, first, table.column};
    if (tables.pair_step == 1) return row.read(0, count);
    // Every other column, which two whole vectors give faster than a gather.
    const uint32_t columns = 2 * count - 1;
    Vector<Real> even = row.read(0, core::least(columns, kLanes<Real>));
    Vector<Real> odd{};
    if (columns > kLanes<Real>) odd = row.read(kLanes<Real>, columns - kLanes<Real>);
    unzip(even, odd, kEachLane<Vector<Real>>);
    return even;
  }

  static Turns from_angles(const core::Tables& tables, const core::Table& table, int64_t first,
                           uint32_t count) {
    double angles[kLanes<Real>] = {};
    for (uint32_t i = 0; i < count; ++i) {
      angles[i] = core::read_real<double>(table.data, tables.dtype,
                                          first + table.column * tables.pair_step * i);
    }
    Real cos[kLanes<Real>];
    Real sin[kLanes<Real>];
    for (uint32_t i = 0; i < kLanes<Real>; ++i) {
      const core::Turn<Real> turn = core::turn_by_angle<Real>(angles[i]);
      cos[i] = turn.cos;
      sin[i] = turn.sin;
    }
    return {load(cos, kLanes<Real>), load(sin, kLanes<Real>)};
  }

  alignas(kVectorBytes) Real entries_[4 * CoefficientCursor<Real>::kApart];
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
