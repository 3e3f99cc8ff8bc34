// The cosine and sine of a pair's angle: from a position and a frequency, or from a table's row.
#pragma once

#include "ropekit/device/fragment.hpp"
#include "ropekit/device/frequencies.h"

namespace ropekit::device {

using Frequencies = ropekit_device_frequencies;

template <class Value>
struct CosSin {
  Value cos;
  Value sin;
};

template <class Value>
ROPEKIT_INLINE CosSin<Value> scaled(const CosSin<Value>& angle, Value amplitude) {
  return {detail::multiply(angle.cos, amplitude), detail::multiply(angle.sin, amplitude)};
}

// An angle in units of 2^-32 of a turn. The wrapping product drops the whole turns exactly, so the
// angle is as good at position 2^31 as at position 1.
ROPEKIT_INLINE uint32_t phase_at(int64_t position, uint64_t turns_per_position) {
  return static_cast<uint32_t>(static_cast<uint64_t>(position) * turns_per_position >> 32);
}

namespace detail {

ROPEKIT_INLINE float radians_of(uint32_t phase) {
  return multiply(static_cast<float>(static_cast<int32_t>(phase)),
                  static_cast<float>(6.283185307179586 / 0x1p32));
}

ROPEKIT_INLINE float cubic(float x, float c0, float c1, float c2, float c3) {
  return multiply_add(multiply_add(multiply_add(c3, x, c2), x, c1), x, c0);
}

ROPEKIT_INLINE float negated_if_second_half(float value, uint32_t quadrant) {
  return bit_cast<float>(bit_cast<uint32_t>(value) ^ (quadrant >> 1 << 31));
}

}  // namespace detail

// Good to float32's last bits. The phase's top bits pick the nearest multiple of 90 degrees, which
// leaves at most 45 degrees for Taylor's series.
ROPEKIT_INLINE CosSin<float> cos_sin_of_phase(uint32_t phase) {
  using detail::cubic, detail::multiply, detail::multiply_add;
  const uint32_t quadrant = (phase + (1U << 29)) >> 30;
  const float x = detail::radians_of(phase - (quadrant << 30));
  const float x2 = multiply(x, x);
  const float sin =
      multiply_add(multiply(x, x2), cubic(x2, -1.F / 6, 1.F / 120, -1.F / 5040, 1.F / 362880), x);
  const float cos = multiply_add(x2, cubic(x2, -1.F / 2, 1.F / 24, -1.F / 720, 1.F / 40320), 1.F);
  const bool odd = (quadrant & 1) != 0;
  return {detail::negated_if_second_half(odd ? sin : cos, quadrant + 1),
          detail::negated_if_second_half(odd ? cos : sin, quadrant)};
}

// With a GPU's special function unit, in a fifth of the instructions. It is good to about 2^-21,
// which is enough for results of 16 bits and not for float32. On the host it is the same as above.
ROPEKIT_INLINE CosSin<float> fast_cos_sin_of_phase(uint32_t phase) {
#if defined(__CUDA_ARCH__)
  const float x = detail::radians_of(phase);
  return {__cosf(x), __sinf(x)};
#else
  return cos_sin_of_phase(phase);
#endif
}

// For an angle that has no phase: that of a fractional position, or one for float64 data.
template <class Value>
ROPEKIT_INLINE CosSin<Value> cos_sin_of_angle(double radians) {
  if constexpr (detail::kSame<Value, double>) {
    return {::cos(radians), ::sin(radians)};
  } else {
    const double turns = detail::multiply(radians, 0.15915494309189535);
    const double fraction = turns - ::nearbyint(turns);
    // The sum's last place is 2^-32, so its low word is the phase.
    const CosSin<float> angle =
        cos_sin_of_phase(static_cast<uint32_t>(detail::bit_cast<uint64_t>(fraction + 0x1.8p20)));
    const float nan_unless_finite = detail::multiply(static_cast<float>(fraction), 0.F);
    return {angle.cos + nan_unless_finite, angle.sin + nan_unless_finite};
  }
}

// Those of `pair` at `position`, amplitude included, as the library finds them for results of type
// Result. With several axes, pass the token's position on the axis frequencies.axis[pair].
template <class Result>
ROPEKIT_INLINE CosSin<float> cos_sin_at(const Frequencies& frequencies, int pair,
                                        int64_t position) {
  static_assert(kFormatOf<Result> != Format::float64, "float64 needs cos_sin_of_angle");
  const uint32_t phase = phase_at(position, frequencies.turns[pair]);
  return scaled(
      detail::is_narrow<Result>() ? fast_cos_sin_of_phase(phase) : cos_sin_of_phase(phase),
      static_cast<float>(frequencies.amplitude));
}

// Those of kPairs consecutive pairs, from the rows of tables that have one value per pair.
template <class Entry, class Value, int kPairs>
ROPEKIT_INLINE void load_cos_sin(const Entry* cos_row, const Entry* sin_row, uint32_t first_pair,
                                 CosSin<Value> (&angles)[kPairs]) {
  Value cos[kPairs];
  Value sin[kPairs];
  Vec<Entry, kPairs>::load(cos_row + first_pair).unpack(cos);
  Vec<Entry, kPairs>::load(sin_row + first_pair).unpack(sin);
  ROPEKIT_UNROLL
  for (int i = 0; i < kPairs; ++i) angles[i] = {cos[i], sin[i]};
}

}  // namespace ropekit::device
