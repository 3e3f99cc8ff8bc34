// The storage types, and their conversions to and from the type that the kernels compute in.
#pragma once

#include <bit>
#include <type_traits>

#include "core/portable.hpp"
#include "ropekit/ropekit.h"

namespace ropekit::core {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};

template <class T>
using RealFor = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
inline constexpr int32_t kDtypeOf = std::is_same_v<T, BFloat16>  ? ROPEKIT_BFLOAT16
                                    : std::is_same_v<T, Float16> ? ROPEKIT_FLOAT16
                                    : std::is_same_v<T, float>   ? ROPEKIT_FLOAT32
                                                                 : ROPEKIT_FLOAT64;

// Calls body(T{}) for the data type T that `dtype` names.
template <class Body>
ROPEKIT_INLINE auto with_data_type(int32_t dtype, const Body& body) {
  if (dtype == ROPEKIT_BFLOAT16) return body(BFloat16{});
  if (dtype == ROPEKIT_FLOAT32) return body(float{});
  if (dtype == ROPEKIT_FLOAT16) return body(Float16{});
  return body(double{});
}

template <class Body>
ROPEKIT_INLINE auto with_cache_type(int32_t dtype, const Body& body) {
  if (dtype == ROPEKIT_FLOAT8_E4M3) return body(Float8E4M3{});
  if (dtype == ROPEKIT_FLOAT8_E5M2) return body(Float8E5M2{});
  return with_data_type(dtype, body);
}

// Rounds to nearest-even into a narrower format. Magnitudes past `largest` become `largest`, which
// is the infinity of a format that overflows, or the last finite code of one that saturates.
template <int kExponentBits, int kMantissaBits>
ROPEKIT_INLINE uint32_t encode(float value, uint32_t largest) {
  constexpr uint32_t kRebias = 127 - ((1U << (kExponentBits - 1)) - 1);
  constexpr uint32_t kDropped = 23 - kMantissaBits;
  constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;

  const uint32_t half_less_if_even = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
  const uint32_t normal = (magnitude - (kRebias << 23) + half_less_if_even) >> kDropped;
  // Adding a float whose last place is one subnormal step makes the FPU do the rounding.
  constexpr uint32_t kAligner = (kRebias + 1 + kDropped) << 23;
  const uint32_t subnormal =
      bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(uint32_t{kAligner})) -
      kAligner;

  const uint32_t code = magnitude < ((kRebias + 1) << 23) ? subnormal : least(normal, largest);
  return magnitude > 0x7f800000U ? kSign - 1 : code | ((bits >> 31) * kSign);
}

ROPEKIT_INLINE float widen(float value) { return value; }
ROPEKIT_INLINE double widen(double value) { return value; }
ROPEKIT_INLINE float widen(BFloat16 value) {
  return bit_cast<float>(static_cast<uint32_t>(value) << 16);
}
ROPEKIT_INLINE float widen(Float16 value) {
#if defined(__CUDA_ARCH__)
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(static_cast<uint16_t>(value)));
  return wide;
#else
  const auto code = static_cast<uint32_t>(value);
  const uint32_t magnitude = code & 0x7fffU;
  const auto subnormal = bit_cast<uint32_t>(static_cast<float>(int32_t(magnitude)) * 0x1p-24F);
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00U ? 224U : 112U) << 23);
  return bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | (code >> 15 << 31));
#endif
}

// Rounds to nearest-even. FP8 saturates.
template <class T, class Real>
ROPEKIT_INLINE T narrow(Real value) {
  [[maybe_unused]] const auto single = static_cast<float>(value);
  [[maybe_unused]] uint16_t code = 0;
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__CUDA_ARCH__)
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(single));
#else
    const auto bits = bit_cast<uint32_t>(single);
    const bool nan = (bits & 0x7fffffffU) > 0x7f800000U;
    code = nan ? 0x7fffU : (bits + 0x7fffU + ((bits >> 16) & 1)) >> 16;
#endif
    return static_cast<T>(code);
  } else if constexpr (std::is_same_v<T, Float16>) {
#if defined(__CUDA_ARCH__)
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(single));
#else
    code = encode<5, 10>(single, 0x7c00);
#endif
    return static_cast<T>(code);
  } else {
    constexpr bool kE4M3 = std::is_same_v<T, Float8E4M3>;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if (kE4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(code) : "f"(single));
    if (!kE4M3) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(code) : "f"(single));
#else
    code = kE4M3 ? encode<4, 3>(single, 0x7e) : encode<5, 2>(single, 0x7b);
#endif
    return static_cast<T>(static_cast<uint8_t>(code));
  }
}

// Element `index` of an array whose data type is known only at run time.
template <class Real>
ROPEKIT_INLINE Real read_real(const void* data, int32_t dtype, int64_t index) {
  return with_data_type(dtype, [&]<class T>(T) {
    return static_cast<Real>(widen(static_cast<const T*>(data)[index]));
  });
}

template <class Real>
ROPEKIT_INLINE void write_real(void* data, int32_t dtype, int64_t index, Real value) {
  with_data_type(dtype, [&]<class T>(T) { static_cast<T*>(data)[index] = narrow<T>(value); });
}

// Four aligned bytes of a value of any type.
ROPEKIT_INLINE uint32_t read_word(const void* address) {
  uint32_t word;
  memcpy(&word, __builtin_assume_aligned(address, sizeof word), sizeof word);
  return word;
}

// An int32 or int64 as it was loaded: two words, with no branch on the type and no arithmetic. So a
// GPU can start other loads before it has to wait for this one. An int32 is read twice, and its
// second copy becomes the sign.
struct IndexWords {
  uint32_t low;
  uint32_t high;

  ROPEKIT_INLINE static IndexWords read(const void* data, bool wide, int64_t index) {
    static_assert(std::endian::native == std::endian::little);
    const char* address = static_cast<const char*>(data) + index * (wide ? 8 : 4);
    return {read_word(address), read_word(address + (wide ? 4 : 0))};
  }
  [[nodiscard]] ROPEKIT_INLINE int64_t value(bool wide) const {
    const int32_t top = static_cast<int32_t>(high) >> (wide ? 0 : 31);
    return static_cast<int64_t>(static_cast<uint64_t>(top) << 32 | low);
  }
};

}  // namespace ropekit::core
