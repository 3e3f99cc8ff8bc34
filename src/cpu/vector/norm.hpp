// A norm's groups, parameters and statistics on the CPU.
#pragma once

#include "cpu/vector/long_sum.hpp"
#include "cpu/vector/tile.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

struct HeadRange {
  uint32_t begin;
  uint32_t end;
};

// Calls body(heads) for each norm group. Without a norm, each head is one.
template <class Body>
ROPEKIT_INLINE void for_groups(const core::Operand& operand, const Body& body) {
  const uint32_t step = operand.norm.over == core::NormOver::heads ? operand.heads : 1;
  for (uint32_t head = 0; head < operand.heads; head += step) body(HeadRange{head, head + step});
}

// The weight and bias of one head, by that head's channels.
template <class Row, class Path>
class NormParameters {
 public:
  using Real = typename Row::Real;

  ROPEKIT_INLINE NormParameters(const core::Operand& operand, uint32_t head)
      : shape_(operand),
        norm_(operand.norm),
        weight_(row_of<Row>(norm_.weight, head)),
        bias_(row_of<Row>(norm_.bias, head)) {}

  [[nodiscard]] ROPEKIT_INLINE size_t index_of(size_t channel) const {
    const bool unrotated = Path::allows(core::kSegments) && norm_.over == core::NormOver::unrotated;
    return unrotated ? shape_.unrotated_index(static_cast<uint32_t>(channel)) : channel;
  }
  [[nodiscard]] ROPEKIT_INLINE Vector<Real> gain(size_t channel, uint32_t count) const {
    const bool is_given = !Path::allows(core::kNoWeight) || weight_.data != nullptr;
    return norm_.gain<Real>(is_given ? weight_.read(index_of(channel), count) : Vector<Real>{} + 1);
  }
  [[nodiscard]] ROPEKIT_INLINE Vector<Real> bias(size_t channel, uint32_t count) const {
    return bias_.data != nullptr ? bias_.read(index_of(channel), count) : Vector<Real>{};
  }

 private:
  // Copies, since a store to the data might otherwise be a store to them.
  core::OperandShape shape_;
  core::Norm norm_;
  Row weight_;
  Row bias_;
};

// for_values(body) calls body(values, count) for each vector of the group's input.
template <class Real, class Path, class ForValues>
ROPEKIT_INLINE core::NormStats<Real> stats_of(const core::Problem& problem, const core::Norm& norm,
                                              const ForValues& for_values) {
  const device::NormGroup<Real> group = norm.group<Real>();
  const bool centers = Path::uses(problem, core::kLayerNorm);
  LongSum<Real> sum;
  if (centers)
    for_values([&](Vector<Real> values, uint32_t count)
                   ROPEKIT_INLINE_LAMBDA { sum.add(first_lanes(values, count)); });
  const Real mean = centers ? group.mean(sum.total()) : 0;
  LongSum<Real> squares;
  for_values([&](Vector<Real> values, uint32_t count) ROPEKIT_INLINE_LAMBDA {
    if (Path::allows(core::kLayerNorm)) values = first_lanes(values - mean, count);
    squares.add(values * values);
  });
  return {mean, group.inverse_rms(squares.total())};
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
