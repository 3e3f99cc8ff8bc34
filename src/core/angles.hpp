// A pair's angle in one call, on the host and on the device: which of the device header's functions
// gives it, and where the tables hold it.
#pragma once

#include "core/tokens.hpp"

namespace ropekit::core {

// 64 bits of a turn are too few for float64 data, and a fractional position has no wrapping
// product.
template <class Path, class Real>
ROPEKIT_INLINE bool needs_radians(const ProblemSettings& problem) {
  return sizeof(Real) == sizeof(double) || unlikely(Path::uses(problem, kFractional));
}

template <class Real>
ROPEKIT_INLINE device::CosSin<Real> with_amplitude(const ProblemSettings& problem,
                                                   const device::CosSin<Real>& angle) {
  return {device::detail::multiply(angle.cos, static_cast<Real>(problem.amplitude.cos)),
          device::detail::multiply(angle.sin, static_cast<Real>(problem.amplitude.sin))};
}

// These take an element of EncodedFrequencies::words.
template <class Path>
ROPEKIT_INLINE device::CosSin<float> cos_sin_from_turns(const ProblemSettings& problem,
                                                        int64_t position, uint64_t word) {
  const uint32_t phase = device::phase_at(position, word);
  return with_amplitude(problem, Path::uses(problem, kWideResults)
                                     ? device::cos_sin_of_phase(phase)
                                     : device::fast_cos_sin_of_phase(phase));
}

template <class Real>
ROPEKIT_INLINE device::CosSin<Real> cos_sin_from_radians(const ProblemSettings& problem,
                                                         double position, uint64_t word) {
  return with_amplitude(problem, device::cos_sin_of_angle<Real>(position * bit_cast<double>(word)));
}

template <class Path, class Real, class Problem>
ROPEKIT_INLINE device::CosSin<Real> cos_sin_of(const Problem& problem, const TokenInfo& info,
                                               uint32_t axis, uint64_t word) {
  if constexpr (sizeof(Real) == sizeof(float)) {
    if (!needs_radians<Path, Real>(problem)) {
      return cos_sin_from_turns<Path>(problem, lookup<Path>(problem).position(info, axis), word);
    }
  }
  return cos_sin_from_radians<Real>(problem, lookup<Path>(problem).real_position(info, axis), word);
}

// A token's rows in the tables, and the column of one pair's first channel.
struct TableCell {
  const char* cos_row;
  const char* sin_row;
  uint32_t axis;
  uint32_t column;
};

template <class Path, class Problem>
ROPEKIT_INLINE TableCell table_cell(const Problem& problem, const TokenInfo& info, uint32_t head,
                                    uint32_t pair) {
  const Divider& block_pairs = problem.window.block_pairs;
  const uint32_t block = Path::uses(problem, kBlocks) ? block_pairs.quotient(pair) : 0;
  const uint32_t axis = Path::uses(problem, kSecondTable) ? block : 0;
  const int64_t position = lookup<Path>(problem).position(info, axis);
  const auto row_of = [&](const auto& view) {
    const int64_t row = static_cast<decltype(view.inner)>(position);
    return view.at({info.sequence, 0}, Path::allows(kTablesPerHead) ? head : 0) + row * view.inner;
  };
  return {row_of(problem.tables[axis].cos), row_of(problem.tables[axis].sin), axis,
          block * problem.columns.block_step +
              (pair - block * block_pairs.divisor) * problem.columns.pair_step};
}

// From a table's values for a pair's two output channels. They need not be equal, so the adjoint is
// a true transpose and not a negated sine.
template <class Path, class Value>
ROPEKIT_INLINE device::Rotation<Value> table_rotation(const ProblemSettings& problem,
                                                      const device::CosSin<Value>& of_x,
                                                      const device::CosSin<Value>& of_y) {
  const device::Rotation<Value> forward = device::rotation_by(of_x, of_y);
  const bool adjoint = Path::uses(problem, kAdjointTables);
  return {forward.x_from_x, adjoint ? forward.y_from_x : forward.x_from_y, forward.y_from_y,
          adjoint ? forward.x_from_y : forward.y_from_x};
}

// Rope.tables writes a Job's angles out. A pair is a channel.
struct TableOutput {
  View cos;
  View sin;
};

ROPEKIT_INLINE void write_table_entry(const Problem& problem,
                                      const EncodedFrequencies<kMaxPairs>& frequencies,
                                      const TableOutput& output, const TokenInfo& info,
                                      uint32_t pair) {
  const auto angle = cos_sin_of<AnyPath, double>(problem, info, frequencies.axis_of(pair),
                                                 frequencies.words[pair]);
  write_real(output.cos.at(info.token) + pair * output.cos.channel, output.cos.dtype, angle.cos);
  write_real(output.sin.at(info.token) + pair * output.sin.channel, output.sin.dtype, angle.sin);
}

}  // namespace ropekit::core
