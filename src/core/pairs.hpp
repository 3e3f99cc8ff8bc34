// The arithmetic of one pair, on the host and on the device. Where a function takes a Value, that
// is a float or a double on a GPU, and a vector of them on the CPU.
#pragma once

#include <cmath>

#include "core/positions.hpp"

namespace ropekit::core {

template <class Value>
struct Turn {
  Value cos;
  Value sin;
};

// The 2x2 matrix that a pair (p, q) is multiplied by. Its signs hold the direction.
template <class Value>
struct Coefficients {
  Value p_from_p;
  Value p_from_q;
  Value q_from_q;
  Value q_from_p;
};

// `u` and `v` are the table's values for the output channels p and q. They need not be equal, so
// the adjoint is a true transpose and not a negated sine.
template <class Value>
ROPEKIT_INLINE Coefficients<Value> coefficients(const Turn<Value>& u, const Turn<Value>& v,
                                                bool adjoint) {
  return {u.cos, adjoint ? v.sin : -u.sin, v.cos, adjoint ? -u.sin : v.sin};
}

// Two rounded products and one rounded sum, on every back end. Eager rounding passes each product
// through the data type with `settle`.
template <class Value, class Settle>
ROPEKIT_INLINE void rotate(Value& p, Value& q, const Coefficients<Value>& by,
                           const Settle& settle) {
  const Value new_p = settle(p * by.p_from_p) + settle(q * by.p_from_q);
  q = settle(q * by.q_from_q) + settle(p * by.q_from_p);
  p = new_p;
}

inline constexpr auto kRadiansPerStep = static_cast<float>(6.283185307179586 / 0x1p32);

// The wrapping product drops the whole turns exactly, at any position.
ROPEKIT_INLINE uint32_t phase_at(int64_t position, uint64_t turns_per_position) {
  return static_cast<uint32_t>(static_cast<uint64_t>(position) * turns_per_position >> 32);
}

// Fused on a GPU, where it shortens a one-token call. Not every x86 CPU can fuse.
ROPEKIT_INLINE float multiply_add(float a, float b, float c) {
  return kOnDevice ? std::fma(a, b, c) : a * b + c;
}

// `phase` counts 2^-32 turns. Its top bits pick the nearest axis, which leaves an eighth of a turn
// for Taylor's series.
ROPEKIT_INLINE Turn<float> turn_by_phase(uint32_t phase) {
  const uint32_t quadrant = (phase + (1U << 29)) >> 30;
  const float x =
      static_cast<float>(static_cast<int32_t>(phase - (quadrant << 30))) * kRadiansPerStep;
  const float x2 = x * x;
  const auto cubic = [&](float c0, float c1, float c2, float c3) {
    return multiply_add(multiply_add(multiply_add(c3, x2, c2), x2, c1), x2, c0);
  };
  const float sin = multiply_add(x * x2, cubic(-1.F / 6, 1.F / 120, -1.F / 5040, 1.F / 362880), x);
  const float cos = multiply_add(x2, cubic(-1.F / 2, 1.F / 24, -1.F / 720, 1.F / 40320), 1);
  const bool odd = (quadrant & 1) != 0;
  const auto negated_if_second_half = [](float value, uint32_t quarter) {
    return bit_cast<float>(bit_cast<uint32_t>(value) ^ (quarter >> 1 << 31));
  };
  return {negated_if_second_half(odd ? sin : cos, quadrant + 1),
          negated_if_second_half(odd ? cos : sin, quadrant)};
}

// `coarse` allows a GPU's own sine and cosine, which take a fifth of the instructions. They are
// good to about 2^-21 on [-pi, pi]: enough for results of 16 bits, and not for float32.
ROPEKIT_INLINE Turn<float> turn_by_phase(uint32_t phase, [[maybe_unused]] bool coarse) {
#if defined(__CUDA_ARCH__)
  const float x = static_cast<float>(static_cast<int32_t>(phase)) * kRadiansPerStep;
  if (coarse) return {__cosf(x), __sinf(x)};
#endif
  return turn_by_phase(phase);
}

template <class Real>
ROPEKIT_INLINE Turn<Real> turn_by_angle(double radians) {
  if constexpr (std::is_same_v<Real, double>) {
    return {std::cos(radians), std::sin(radians)};
  } else {
    const double turns = radians * 0.15915494309189535;
    const double fraction = turns - std::nearbyint(turns);
    // The sum's last place is 2^-32, so its low word is the phase.
    const Turn<float> turn =
        turn_by_phase(static_cast<uint32_t>(bit_cast<uint64_t>(fraction + 0x1.8p20)));
    const float nan_unless_finite = static_cast<float>(fraction) * 0;
    return {turn.cos + nan_unless_finite, turn.sin + nan_unless_finite};
  }
}

// 64 bits of a turn are too few for float64 data, and a fractional position has no wrapping
// product.
ROPEKIT_INLINE bool rates_are_radians(bool float64, const Positions& positions) {
  return float64 || rarely(positions.fractional);
}

template <class Real>
ROPEKIT_INLINE Turn<Real> amplified(const Turn<Real>& turn, double amplitude) {
  return {turn.cos * static_cast<Real>(amplitude), turn.sin * static_cast<Real>(amplitude)};
}

template <class Real>
ROPEKIT_INLINE Turn<Real> turn_at_rate(const Problem& problem, const Place& place, uint32_t axis,
                                       uint64_t rate, bool coarse = false) {
  const Positions& positions = problem.positions;
  constexpr bool kFloat64 = std::is_same_v<Real, double>;
  if constexpr (!kFloat64) {
    if (!rates_are_radians(kFloat64, positions)) {
      const int64_t position = axis == 0 ? place.rows[0] : whole_position(positions, place, axis);
      return amplified(turn_by_phase(phase_at(position, rate), coarse), problem.amplitude);
    }
  }
  return amplified(
      turn_by_angle<Real>(real_position(positions, place, axis) * bit_cast<double>(rate)),
      problem.amplitude);
}

// Where the tables hold `u` of one pair.
struct TableCell {
  uint32_t axis;
  int64_t cos;
  int64_t sin;
};

ROPEKIT_INLINE TableCell table_cell(const Problem& problem, const Place& place, uint32_t pair) {
  const Tables& tables = problem.tables;
  const Divider& block_pairs = problem.window.block_pairs;
  const uint32_t block = problem.window.has_blocks ? block_pairs.quotient(pair) : 0;
  const uint32_t column =
      block * tables.block_step + (pair - block * block_pairs.divisor) * tables.pair_step;
  const uint32_t axis = tables.one_per_block ? block : 0;
  const int64_t row = axis == 0 ? place.rows[0] : place.rows[1];
  const auto index = [&](const Table& table) {
    return place.sequence * table.sequence + row * table.row + column * table.column;
  };
  return {axis, index(tables.of_axis[axis].cos), index(tables.of_axis[axis].sin)};
}

// The root of a norm, in the type that a kernel computes in.
template <class Real>
struct Root {
  Real inverse_count;
  Real eps;

  ROPEKIT_INLINE static Root of(const Norm& norm) {
    return {static_cast<Real>(norm.inverse_count), static_cast<Real>(norm.eps)};
  }
  [[nodiscard]] ROPEKIT_INLINE Real scale(Real sum_of_squares) const {
    const Real mean = sum_of_squares * inverse_count + eps;
#if defined(__CUDA_ARCH__)
    return rsqrt(mean);
#else
    return 1 / std::sqrt(mean);
#endif
  }
};

template <class Real>
ROPEKIT_INLINE Real inverse_rms(const Norm& norm, Real sum_of_squares) {
  return Root<Real>::of(norm).scale(sum_of_squares);
}

// The backward pass of y = x * inverse_rms * weight, for one group of values under a root.
template <class Real>
struct NormSlope {
  Real scale;
  Real pull;  // how strongly each input is drawn back through the root

  // `alignment` is the group's sum of dy * weight * x.
  ROPEKIT_INLINE static NormSlope of(const Norm& norm, Real sum_of_squares, Real alignment) {
    const Real scale = inverse_rms(norm, sum_of_squares);
    return {scale, alignment * scale * static_cast<Real>(norm.inverse_count)};
  }
  template <class Value>
  [[nodiscard]] ROPEKIT_INLINE Value input_grad(Value x, Value dy, Value weight) const {
    return (dy * weight - x * scale * pull) * scale;
  }
  template <class Value>
  [[nodiscard]] ROPEKIT_INLINE Value weight_grad(Value x, Value dy) const {
    return dy * (x * scale);
  }
};

// One element of Rope.tables.
ROPEKIT_INLINE void write_table_entry(const Problem& problem, const Frequencies& frequencies,
                                      const TableOutput& output, const Place& place,
                                      uint32_t pair) {
  const Turn<double> turn =
      turn_at_rate<double>(problem, place, frequencies.axis_of_pair[pair], frequencies.rates[pair]);
  const auto write = [&](const Heads& table, double value) {
    write_real(table.data, output.dtype, table.token.at(place.token) + pair * table.channel, value);
  };
  write(output.cos, turn.cos);
  write(output.sin, turn.sin);
}

}  // namespace ropekit::core
