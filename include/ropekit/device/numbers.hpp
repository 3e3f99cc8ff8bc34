// The storage types, and their conversions to and from the type that arithmetic is done in.
#pragma once

#include "ropekit/device/portable.hpp"

// CUDA's types. Your file includes the headers of those that it uses.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

namespace ropekit::device {

// The same formats as bare bits, for code that includes none of those headers.
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};

enum class Format { unknown, float64, float32, float16, bfloat16, e4m3, e5m2 };

// Specialise this for a type of your own that holds exactly the bits of a format.
template <class T>
inline constexpr Format kFormatOf =
    detail::kSame<T, double>                                          ? Format::float64
    : detail::kSame<T, float>                                         ? Format::float32
    : detail::kSame<T, Float16> || detail::kSame<T, __half>           ? Format::float16
    : detail::kSame<T, BFloat16> || detail::kSame<T, __nv_bfloat16>   ? Format::bfloat16
    : detail::kSame<T, Float8E4M3> || detail::kSame<T, __nv_fp8_e4m3> ? Format::e4m3
    : detail::kSame<T, Float8E5M2> || detail::kSame<T, __nv_fp8_e5m2> ? Format::e5m2
                                                                      : Format::unknown;

// The type that arithmetic on a T is done in.
template <class T>
using Real = detail::Conditional<kFormatOf<T> == Format::float64, double, float>;

namespace detail {

template <class T>
using Bits = Conditional<sizeof(T) == 1, uint8_t, uint16_t>;

// Unlike ?:, this keeps g++ from moving floating-point work into a branch that it can't vectorise.
template <class Integer>
ROPEKIT_INLINE Integer blend(bool condition, Integer if_true, Integer if_false) {
  const Integer mask = -static_cast<Integer>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

// Rounds a float's bits to nearest-even at bit `kDropped`. Words may be a CPU vector.
template <int kDropped, class Words>
ROPEKIT_INLINE Words add_rounding(Words bits) {
  return bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U);
}

// A narrower format, converted without hardware. Magnitudes past kLargest become kLargest, which is
// the infinity of a format that overflows, or the last finite code of one that saturates.
template <int kExponentBits, int kMantissaBits, uint32_t kLargest, uint32_t kFirstSpecial>
struct Codec {
  static constexpr uint32_t kRebias = 127 - ((1U << (kExponentBits - 1)) - 1);
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  // A float whose last place is one subnormal step of the format.
  static constexpr uint32_t kAligner = (kRebias + 1 + kDropped) << 23;

  ROPEKIT_INLINE static uint32_t encode(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffffU;
    const auto normal =
        static_cast<int32_t>(add_rounding<kDropped>(magnitude - (kRebias << 23)) >> kDropped);
    // The sum makes the FPU do the rounding.
    const uint32_t subnormal =
        bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(uint32_t{kAligner})) -
        kAligner;
    const auto size = static_cast<int32_t>(magnitude);
    const uint32_t code = blend<uint32_t>(size < int32_t{(kRebias + 1) << 23}, subnormal,
                                          normal < int32_t{kLargest} ? normal : int32_t{kLargest});
    return blend(size > 0x7f800000, kSign - 1, code | ((bits >> 31) * kSign));
  }

  ROPEKIT_INLINE static float decode(uint32_t code) {
    const uint32_t magnitude = code & (kSign - 1);
    const auto size = static_cast<int32_t>(magnitude);
    const float subnormal =
        bit_cast<float>(kAligner + magnitude) - bit_cast<float>(uint32_t{kAligner});
    const uint32_t normal = ((magnitude << kDropped) + (kRebias << 23)) |
                            blend(size >= int32_t{kFirstSpecial}, 0x7f800000U, 0U);
    const uint32_t wide = blend(size < (1 << kMantissaBits), bit_cast<uint32_t>(subnormal), normal);
    return bit_cast<float>(wide | (code >> (kExponentBits + kMantissaBits) << 31));
  }
};

template <Format kFormat>
using CodecOf = Conditional<
    kFormat == Format::float16, Codec<5, 10, 0x7c00, 0x7c00>,
    Conditional<kFormat == Format::e4m3, Codec<4, 3, 0x7e, 0x7f>, Codec<5, 2, 0x7b, 0x7c>>>;

template <Format kFormat>
ROPEKIT_INLINE float decode(uint32_t code) {
  if (kFormat == Format::bfloat16) return bit_cast<float>(code << 16);
#if defined(__CUDA_ARCH__)
  auto half = static_cast<uint16_t>(kFormat == Format::e5m2 ? code << 8 : code);
  if constexpr (kFormat == Format::e4m3) {
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(half));
    half = static_cast<uint16_t>(halves);
#else
    return CodecOf<kFormat>::decode(code);
#endif
  }
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
  return wide;
#else
#if defined(__aarch64__) && !defined(__CUDACC__)
  if (kFormat == Format::float16) return bit_cast<__fp16>(static_cast<uint16_t>(code));
#endif
  return CodecOf<kFormat>::decode(code);
#endif
}

template <Format kFormat>
ROPEKIT_INLINE uint32_t encode_without_hardware(float value) {
  if (kFormat != Format::bfloat16) return CodecOf<kFormat>::encode(value);
  const auto bits = bit_cast<uint32_t>(value);
  return blend(value != value, 0x7fffU, add_rounding<16>(bits) >> 16);  // NOLINT(misc-redundant-*)
}

// The codes of two values side by side. A GPU converts both in one instruction.
template <Format kFormat>
ROPEKIT_INLINE uint32_t encode(float low, float high) {
  constexpr bool kIsFp8 = kFormat == Format::e4m3 || kFormat == Format::e5m2;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (!kIsFp8) {
    uint32_t codes;
    if (kFormat == Format::float16)
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(high), "f"(low));
    if (kFormat == Format::bfloat16)
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(high), "f"(low));
    return codes;
  } else if constexpr (__CUDA_ARCH__ >= 890) {
    uint16_t codes;
    if (kFormat == Format::e4m3)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    if (kFormat == Format::e5m2)
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  } else
#elif defined(__aarch64__) && !defined(__CUDACC__)
  if constexpr (kFormat == Format::float16) {
    const __fp16 halves[] = {static_cast<__fp16>(low), static_cast<__fp16>(high)};
    return bit_cast<uint32_t>(halves);
  } else
#endif
  {
    return encode_without_hardware<kFormat>(low) | encode_without_hardware<kFormat>(high)
                                                       << (kIsFp8 ? 8 : 16);
  }
}

template <class T>
ROPEKIT_INLINE constexpr bool is_narrow() {
  static_assert(kFormatOf<T> != Format::unknown, "specialise ropekit::device::kFormatOf for T");
  return sizeof(T) < sizeof(float);
}

}  // namespace detail

// Exact.
template <class T>
ROPEKIT_INLINE Real<T> widen(T value) {
  if constexpr (detail::is_narrow<T>()) {
    return detail::decode<kFormatOf<T>>(detail::bit_cast<detail::Bits<T>>(value));
  } else {
    return value;
  }
}

// Rounds to nearest-even. FP8 saturates, so only a NaN becomes NaN. A double passes through float.
template <class T, class From>
ROPEKIT_INLINE T narrow(From value) {
  if constexpr (detail::is_narrow<T>()) {
    const uint32_t codes = detail::encode<kFormatOf<T>>(static_cast<float>(value), 0);
    return detail::bit_cast<T>(static_cast<detail::Bits<T>>(codes));
  } else {
    return static_cast<T>(value);
  }
}

// The value that a store as T and a load would give.
template <class T>
ROPEKIT_INLINE Real<T> round_to(Real<T> value) {
  if constexpr (kFormatOf<T> == Format::bfloat16) {
    return detail::bit_cast<float>(detail::encode<Format::bfloat16>(0, value));  // needs no shift
  } else {
    return widen(narrow<T>(value));
  }
}

}  // namespace ropekit::device
