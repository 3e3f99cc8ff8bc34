// Scaling for a narrow type, and finding a slot in a paged cache.
#pragma once

#include "ropekit/device/fragment.hpp"

namespace ropekit::device {

// Divides by a scale. A stored value is narrow<T>(scale.divide(value)), which is rounded once.
template <class Scalar>
class Scale {
 public:
  ROPEKIT_INLINE explicit Scale(Scalar scale) : scale_(scale), inverse_(reciprocal(scale)) {}

  // Whether it is finite and no smaller than float32's smallest normal number.
  ROPEKIT_INLINE static bool is_valid(Scalar scale) {
    const Scalar size = scale < 0 ? -scale : scale;
    return size >= Scalar(0x1p-126) && size <= Scalar(0x1.fffffep127);
  }

  // A GPU's division takes a dozen instructions and a branch. A product with the reciprocal would
  // break ties wrongly, so one Newton step on its exact remainder follows (Markstein's division).
  template <class Value>
  [[nodiscard]] ROPEKIT_INLINE Value divide(Value value) const {
#if defined(__CUDA_ARCH__)
    const Value estimate = detail::multiply(value, inverse_);
    const Value quotient = ::fma(-::fma(estimate, scale_, -value), inverse_, estimate);
    // The step would turn an infinity into NaN, and could lose the sign of a zero.
    return ::fabs(quotient) > 0 ? quotient : estimate;
#else
    return value / scale_;
#endif
  }

 private:
  ROPEKIT_INLINE static Scalar reciprocal(Scalar scale) {
#if defined(__CUDA_ARCH__)
    if constexpr (detail::kSame<Scalar, float>) {
      // Within an ulp, with no slow path. The Newton step makes it the nearest in all but a few
      // cases.
      float rough;
      asm("rcp.approx.f32 %0, %1;" : "=f"(rough) : "f"(scale));
      return ::fma(::fma(-rough, scale, 1.F), rough, rough);
    } else
#endif
    {
      return 1 / scale;
    }
  }

  Scalar scale_;
  [[maybe_unused]] Scalar inverse_;  // only a GPU reads it
};

// An unpacked Fragment divided by the scale, in the type T.
template <class T, class Scalar, int kCount>
ROPEKIT_INLINE Fragment<T, kCount / 2> quantize(const Scalar (&values)[kCount],
                                                const Scale<Scalar>& scale) {
  Scalar quotients[kCount];
  ROPEKIT_UNROLL
  for (int i = 0; i < kCount; ++i) quotients[i] = scale.divide(values[i]);
  return Fragment<T, kCount / 2>::pack(quotients);
}

// Division by a run-time constant as a multiplication, exact for numerators below 2^31.
struct Divider {
  uint32_t divisor = 1;
  uint32_t multiplier = uint32_t{1} << 31;
  uint32_t shift = 31;

  // Make it on the host, since this itself divides. A value below 1 stands for 1.
  ROPEKIT_INLINE static Divider by(int64_t value) {
    const auto divisor = static_cast<uint32_t>(value > 1 ? value : 1);
    uint32_t shift = 31;
    while ((uint64_t{1} << (shift - 31)) < divisor) ++shift;
    return {divisor, static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor),
            shift};
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t quotient(uint32_t n) const {
    return static_cast<uint32_t>(uint64_t{n} * multiplier >> shift);
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t remainder(uint32_t n) const {
    return n - quotient(n) * divisor;
  }
};

struct PageAndRow {
  uint32_t page;
  uint32_t row;
};

// Of a slot in [0, 2^31).
ROPEKIT_INLINE PageAndRow page_and_row(const Divider& page_size, uint32_t slot) {
  return {page_size.quotient(slot), page_size.remainder(slot)};
}

}  // namespace ropekit::device
