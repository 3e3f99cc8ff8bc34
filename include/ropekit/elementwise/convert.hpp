// Conversions between element types, in each rounding mode. They have no branches, so that a loop
// over them vectorises, and they never change the floating-point environment.
#pragma once

#include <limits>

#include "ropekit/elementwise/types.hpp"

namespace ropekit::elementwise {

// The numbers are Ascend's. `none` is for exact casts; an inexact one then rounds ties to even.
enum class Round { none = 0, ties_to_even = 1, ties_away = 4, toward_zero = 5 };

namespace detail {

template <Round mode>
inline constexpr bool kTiesToEven = mode == Round::none || mode == Round::ties_to_even;

template <class T>
inline constexpr bool kIs16BitFloat = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// Device code cannot call numeric_limits without an nvcc flag.
template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();

using device::detail::bit_cast;
using device::detail::blend;

// The device header rounds ties to even. What follows is for the other two modes.
// After this, shifting the low `count` bits away rounds the value.
template <Round mode>
ROPEKIT_OPERATION uint32_t add_rounding(uint32_t value, int32_t count) {
  return mode == Round::ties_away ? value + (1U << (count - 1)) : value;
}

inline constexpr uint32_t kMagnitudeBits = 0x7fffffff;
inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr uint32_t kNarrowNan = 0x7fff;  // what a GPU's conversions give, in both types
inline constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

template <Round mode>
ROPEKIT_OPERATION BFloat16 to_bfloat16(float value) {
  const uint32_t bits = add_rounding<mode>(bit_cast<uint32_t>(value), 16);
  return {static_cast<uint16_t>(blend(value != value, kNarrowNan, bits >> 16))};
}

// How many times 2^-24 a magnitude below 2^-14 is. For a larger one the result means nothing.
template <Round mode>
ROPEKIT_OPERATION int32_t float16_subnormal(uint32_t magnitude) {
  const uint32_t small = blend(magnitude < kFloat16Rebias + (1U << 23), magnitude, 0U);
  const auto halves = static_cast<int32_t>(bit_cast<float>(small) * 0x1p25F);
  return (halves + int32_t{mode == Round::ties_away}) >> 1;
}

template <Round mode>
ROPEKIT_OPERATION Float16 to_float16(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & kMagnitudeBits;
  const bool stays_finite = mode == Round::toward_zero && magnitude != kInfinityBits;
  const int32_t limit = stays_finite ? 0x7bff : 0x7c00;
  const auto normal =
      static_cast<int32_t>(add_rounding<mode>(magnitude - kFloat16Rebias, 13) >> 13);
  const auto size = bit_cast<float>(magnitude);
  const int32_t finite =
      blend(size < 0x1p-14F, float16_subnormal<mode>(magnitude), normal < limit ? normal : limit);
  const uint32_t narrow = static_cast<uint32_t>(finite) | ((bits ^ magnitude) >> 16);
  return {static_cast<uint16_t>(blend(value != value, kNarrowNan, narrow))};
}

template <class Float, Round mode, class Integer>
ROPEKIT_OPERATION Float integer_to_float(Integer value) {
  constexpr int kDigits = std::numeric_limits<Float>::digits;
  constexpr int kWidth = std::numeric_limits<Integer>::digits;
  if constexpr (kTiesToEven<mode> || kWidth <= kDigits) {
    return static_cast<Float>(value);
  } else {
    // Round the magnitude as an integer, after which the conversion is exact.
    using Unsigned = std::make_unsigned_t<Integer>;
    const auto bits = static_cast<Unsigned>(value);
    Unsigned magnitude = value < 0 ? -bits : bits;
    Unsigned dropped = magnitude >> kDigits;
    dropped |= dropped >> 1;
    dropped |= dropped >> 2;
    dropped |= dropped >> 4;
    if constexpr (kWidth > 32) {
      dropped |= dropped >> 8;
      dropped |= dropped >> 16;
      dropped |= dropped >> 32;
    }
    if constexpr (mode == Round::ties_away) magnitude += (dropped + 1) >> 1;
    const Integer sign = value < 0 ? -1 : 1;
    return static_cast<Float>(magnitude & ~dropped) * static_cast<Float>(sign);
  }
}

template <class To, class From>
ROPEKIT_OPERATION To saturate(From value) {
  if constexpr (sizeof(To) < sizeof(From)) {
    value = value > kLargest<To> ? kLargest<To> : value;
    value = value < ~kLargest<To> ? ~kLargest<To> : value;
  }
  return static_cast<To>(value);
}

template <class Integer, Round mode, class Float>
ROPEKIT_OPERATION Integer float_to_integer(Float value) {
  using Bits = std::conditional_t<sizeof(Float) == 8, int64_t, int32_t>;
  using Wide = std::conditional_t<sizeof(Integer) == 8, int64_t, Bits>;
  constexpr Float kLowest = static_cast<Float>(~kLargest<Wide>);
  const bool too_high = value >= -kLowest;
  const bool too_low = value <= kLowest;
  const bool fits = static_cast<bool>(int{value > kLowest} & int{value < -kLowest});  // NaN doesn't
  const auto safe = bit_cast<Float>(blend<Bits>(fits, bit_cast<Bits>(value), 0));

  auto whole = static_cast<Wide>(safe);
  if constexpr (mode != Round::toward_zero) {
    const Float rest = safe - static_cast<Float>(whole);
    const Wide tie_moves = mode == Round::ties_away ? 1 : whole & 1;
    whole += Wide{rest > Float{0.5}} | (Wide{rest == Float{0.5}} & tie_moves);
    whole -= Wide{rest < Float{-0.5}} | (Wide{rest == Float{-0.5}} & tie_moves);
  }
  return saturate<Integer>(blend(too_high, kLargest<Wide>, blend(too_low, ~kLargest<Wide>, whole)));
}

template <class To, Round mode, class From>
ROPEKIT_OPERATION To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (requires { value.real; }) {
    using Part = decltype(To::real);
    return {convert<Part, mode>(value.real), convert<Part, mode>(value.imag)};
  } else if constexpr (kIs16BitFloat<From>) {
    return convert<To, mode>(device::widen(value));
  } else if constexpr (kIs16BitFloat<To>) {
    static_assert(std::is_same_v<From, float> || std::is_same_v<From, int16_t>,
                  "this cast would round twice; spell out the step through float");
    if constexpr (kTiesToEven<mode>) {
      return device::narrow<To>(value);
    } else if constexpr (std::is_same_v<To, Float16>) {
      return to_float16<mode>(static_cast<float>(value));
    } else {
      return to_bfloat16<mode>(static_cast<float>(value));
    }
  } else if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
    return saturate<To>(value);
  } else if constexpr (std::is_integral_v<From>) {
    return integer_to_float<To, mode>(value);
  } else if constexpr (std::is_integral_v<To>) {
    return float_to_integer<To, mode>(value);
  } else {
    static_assert(sizeof(To) > sizeof(From) || kTiesToEven<mode>,
                  "a cast from double to float can only round ties to even");
    return static_cast<To>(value);
  }
}

}  // namespace detail
}  // namespace ropekit::elementwise
