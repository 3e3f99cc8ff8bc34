// The norm stage: its settings, and the steps that both back ends take with them. A Value is a
// float or a double on a GPU, and a vector of them on the CPU.
#pragma once

#include "core/features.hpp"
#include "core/view.hpp"
#include "ropekit/device/norm.hpp"

namespace ropekit::core {

enum class NormOver : int32_t { nothing, head, heads, unrotated };

// The statistics of one norm group.
template <class Real>
struct NormStats {
  Real mean;  // LayerNorm only
  Real inverse_rms;
};

template <class Scalar>
struct BasicNorm {
  Scalar inverse_size;  // of a group
  Scalar eps;
  Scalar weight_offset;
  NormOver over;
  SharedValues weight;  // not given: 1
  SharedValues bias;

  template <class Real>
  [[nodiscard]] ROPEKIT_INLINE device::NormGroup<Real> group() const {
    return {static_cast<Real>(inverse_size), static_cast<Real>(eps)};
  }

  template <class To>
  [[nodiscard]] BasicNorm<To> as() const {
    const auto to = [](Scalar value) { return static_cast<To>(value); };
    return {to(inverse_size), to(eps), to(weight_offset), over, weight, bias};
  }

  // What a stored weight multiplies by, and whether that is just the weight.
  [[nodiscard]] ROPEKIT_INLINE bool gain_is_weight() const { return weight_offset == 0; }
  template <class Real, class Value>
  [[nodiscard]] ROPEKIT_INLINE Value gain(Value stored_weight) const {
    return stored_weight + static_cast<Real>(weight_offset);
  }
};

using Norm = BasicNorm<double>;

// The GPU's forward kernels and the CPU's staged loop call this. The CPU's fused loop, the
// projection's epilogue and the backward passes do not.
//
// Each option is a loop of its own, so that a GPU jumps over it once and not for every value.
// round(value) rounds to the data's type, and load_biases(array) is called only with kBias.
template <class Path, class Problem, class Value, int kCount, class Real, class LoadBiases,
          class Round>
ROPEKIT_INLINE void apply_norm(const Problem& problem, Value (&values)[kCount],
                               NormStats<Real> stats, const Value (&gains)[kCount],
                               const LoadBiases& load_biases, const Round& round) {
  if (Path::uses(problem, kLayerNorm)) {
    ROPEKIT_UNROLL
    for (Value& value : values) value -= stats.mean;
  }
  if (Path::uses(problem, kRoundBeforeWeight)) {
    ROPEKIT_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = device::normalize(values[i], stats.inverse_rms, gains[i], round);
  } else {
    ROPEKIT_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = device::normalize(values[i], stats.inverse_rms, gains[i]);
  }
  if (Path::uses(problem, kBias)) {
    Value biases[kCount];
    load_biases(biases);
    ROPEKIT_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += biases[i];
  }
  if (Path::uses(problem, kRoundBetween) && !Path::uses(problem, kNormAfter)) {
    ROPEKIT_UNROLL
    for (Value& value : values) value = round(value);
  }
}

}  // namespace ropekit::core
