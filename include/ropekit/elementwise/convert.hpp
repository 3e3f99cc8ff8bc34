// Conversions between element types, in each rounding mode. They have no branches, so that a loop
// over them vectorises, and they never change the floating-point environment.
#pragma once

#include <cstring>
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

// Device code cannot call numeric_limits or std::bit_cast without an nvcc flag.
template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();

template <class To, class From>
ROPEKIT_OPERATION To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// Unlike ?:, this keeps g++ from moving floating-point work into a branch that it can't vectorise.
template <class Integer>
ROPEKIT_OPERATION Integer blend(bool condition, Integer if_true, Integer if_false) {
  const Integer mask = -static_cast<Integer>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

// After this, shifting the low `count` bits away rounds the value.
template <Round mode>
ROPEKIT_OPERATION uint32_t add_rounding(uint32_t value, int32_t count) {
  const uint32_t half = 1U << (count - 1);
  if constexpr (kTiesToEven<mode>) {
    return value + (half - 1) + ((value >> count) & 1U);
  } else {
    return mode == Round::ties_away ? value + half : value;
  }
}

inline constexpr uint32_t kMagnitudeBits = 0x7fffffff;
inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr uint32_t kNarrowNan = 0x7fff;  // what a GPU's conversions give, in both types
inline constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

ROPEKIT_OPERATION float widen(BFloat16 value) {
  return same_bits<float>(uint32_t{value.bits} << 16);
}

ROPEKIT_OPERATION float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t bits = uint32_t{value.bits} << 16;
  const uint32_t magnitude = (bits & kMagnitudeBits) >> 3;
  const auto shifted = static_cast<int32_t>(magnitude);
  const uint32_t rebias = blend(shifted >= 0x7c00 << 13, 2 * kFloat16Rebias, kFloat16Rebias);
  const float subnormal = static_cast<float>(shifted) * 0x1p-37F;
  const uint32_t wide =
      blend(shifted < 0x400 << 13, same_bits<uint32_t>(subnormal), magnitude + rebias);
  return same_bits<float>(wide | (bits & ~kMagnitudeBits));
#endif
}

template <Round mode>
ROPEKIT_OPERATION BFloat16 to_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (kTiesToEven<mode>) {
    uint32_t pair;  // the two-value instruction is the faster one
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    return {static_cast<uint16_t>(pair)};
  } else
#endif
  {
    const auto bits = same_bits<uint32_t>(value);
    const bool is_nan = value != value;
    return {
        static_cast<uint16_t>(blend(is_nan, kNarrowNan << 16, add_rounding<mode>(bits, 16)) >> 16)};
  }
}

// How many times 2^-24 a magnitude below 2^-14 is. For a larger one the result means nothing.
template <Round mode>
ROPEKIT_OPERATION int32_t float16_subnormal(uint32_t magnitude) {
  if constexpr (kTiesToEven<mode>) {
    // Floats just above one half are 2^-24 apart, so the sum does the rounding.
    const float sum = same_bits<float>(magnitude) + 0.5F;
    return static_cast<int32_t>(same_bits<uint32_t>(sum) - same_bits<uint32_t>(0.5F));
  } else {
    const uint32_t small = blend(magnitude < kFloat16Rebias + (1U << 23), magnitude, 0U);
    const auto halves = static_cast<int32_t>(same_bits<float>(small) * 0x1p25F);
    return (halves + int32_t{mode == Round::ties_away}) >> 1;
  }
}

template <Round mode>
ROPEKIT_OPERATION Float16 to_float16(float value) {
#ifdef __CUDA_ARCH__
  if constexpr (kTiesToEven<mode>) {
    Float16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
  } else
#endif
  {
    const auto bits = same_bits<uint32_t>(value);
    const uint32_t magnitude = bits & kMagnitudeBits;
    const bool stays_finite = mode == Round::toward_zero && magnitude != kInfinityBits;
    const int32_t limit = stays_finite ? 0x7bff : 0x7c00;
    const auto normal =
        static_cast<int32_t>(add_rounding<mode>(magnitude - kFloat16Rebias, 13) >> 13);
    const auto size = same_bits<float>(magnitude);
    const int32_t finite =
        blend(size < 0x1p-14F, float16_subnormal<mode>(magnitude), normal < limit ? normal : limit);
    const uint32_t narrow = static_cast<uint32_t>(finite) | ((bits ^ magnitude) >> 16);
    return {static_cast<uint16_t>(blend(value != value, kNarrowNan, narrow))};
  }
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
  const auto safe = same_bits<Float>(blend<Bits>(fits, same_bits<Bits>(value), 0));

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
    return convert<To, mode>(widen(value));
  } else if constexpr (kIs16BitFloat<To>) {
    static_assert(std::is_same_v<From, float> || std::is_same_v<From, int16_t>,
                  "this cast would round twice; spell out the step through float");
    if constexpr (std::is_same_v<To, Float16>) {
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
