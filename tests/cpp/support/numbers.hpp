// The storage types by their definitions, in plain arithmetic that shares nothing with the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "ropekit/ropekit.h"

namespace ropekit::test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline int64_t bytes_of(int32_t dtype) {
  switch (dtype) {
    case ROPEKIT_FLOAT8_E4M3:
    case ROPEKIT_FLOAT8_E5M2: return 1;
    case ROPEKIT_FLOAT16:
    case ROPEKIT_BFLOAT16: return 2;
    case ROPEKIT_FLOAT32:
    case ROPEKIT_INT32: return 4;
    default: return 8;
  }
}

inline bool is_integer(int32_t dtype) { return dtype == ROPEKIT_INT32 || dtype == ROPEKIT_INT64; }

// A floating-point type narrower than float32.
struct NarrowFormat {
  int mantissa_bits;
  int least_exponent;  // of a normal number
  double largest;
  uint32_t sign;
  bool saturates;
  bool has_infinity;

  static NarrowFormat of(int32_t dtype) {
    switch (dtype) {
      case ROPEKIT_FLOAT16: return {10, -14, 65504, 0x8000, false, true};
      case ROPEKIT_BFLOAT16: return {7, -126, 0x1.fep127, 0x8000, false, true};
      case ROPEKIT_FLOAT8_E4M3: return {3, -6, 448, 0x80, true, false};
      default: return {2, -14, 57344, 0x80, true, true};
    }
  }

  [[nodiscard]] int exponent_of(double value) const {
    return value == 0 ? least_exponent : std::max(std::ilogb(value), least_exponent);
  }

  [[nodiscard]] double round(double value) const {
    if (std::isfinite(value)) {
      const double step = std::ldexp(1.0, exponent_of(value) - mantissa_bits);
      value = std::rint(value / step) * step;
    }
    if (std::abs(value) > largest) return std::copysign(saturates ? largest : kInfinity, value);
    return value;
  }

  // `value` must be one that the format holds.
  [[nodiscard]] uint32_t encode(double value) const {
    if (std::isnan(value)) return sign - 1;
    if (std::isinf(value)) return encode(std::copysign(largest, value)) + 1;
    const int exponent = exponent_of(value);
    const auto steps = static_cast<uint32_t>(std::ldexp(std::abs(value), mantissa_bits - exponent));
    const auto binades = static_cast<uint32_t>(exponent - least_exponent);
    return (std::signbit(value) ? sign : 0) + (binades << mantissa_bits) + steps;
  }

  [[nodiscard]] double decode(uint32_t code) const {
    const uint32_t magnitude = code & (sign - 1);
    const uint32_t binades = std::max(magnitude >> mantissa_bits, 1U) - 1;
    const uint32_t steps = magnitude - (binades << mantissa_bits);
    double value = std::ldexp(steps, static_cast<int>(binades) + least_exponent - mantissa_bits);
    if (value > largest) value = has_infinity && steps == 1U << mantissa_bits ? kInfinity : kNan;
    return (code & sign) != 0 ? -value : value;
  }
};

// To nearest-even, in one step.
inline double round_to(int32_t dtype, double value) {
  if (dtype == ROPEKIT_FLOAT64) return value;
  if (dtype == ROPEKIT_FLOAT32) return static_cast<float>(value);
  return NarrowFormat::of(dtype).round(value);
}

template <class T>
T load_as(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void store_as(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

inline int64_t load_integer(int32_t dtype, const void* address) {
  return dtype == ROPEKIT_INT32 ? load_as<int32_t>(address) : load_as<int64_t>(address);
}

inline double load(int32_t dtype, const void* address) {
  if (is_integer(dtype)) return static_cast<double>(load_integer(dtype, address));
  if (dtype == ROPEKIT_FLOAT64) return load_as<double>(address);
  if (dtype == ROPEKIT_FLOAT32) return load_as<float>(address);
  return NarrowFormat::of(dtype).decode(bytes_of(dtype) == 2 ? load_as<uint16_t>(address)
                                                             : load_as<uint8_t>(address));
}

inline void store(int32_t dtype, void* address, double value) {
  if (dtype == ROPEKIT_INT32) return store_as(address, static_cast<int32_t>(value));
  if (dtype == ROPEKIT_INT64) return store_as(address, static_cast<int64_t>(value));
  if (dtype == ROPEKIT_FLOAT64) return store_as(address, value);
  if (dtype == ROPEKIT_FLOAT32) return store_as(address, static_cast<float>(value));
  const NarrowFormat format = NarrowFormat::of(dtype);
  const uint32_t code = format.encode(format.round(value));
  if (bytes_of(dtype) == 2) return store_as(address, static_cast<uint16_t>(code));
  store_as(address, static_cast<uint8_t>(code));
}

}  // namespace ropekit::test
