// From the C ABI's dtypes, known at run time, to the device header's types.
#pragma once

#include "core/portable.hpp"
#include "ropekit/device/numbers.hpp"
#include "ropekit/ropekit.h"

namespace ropekit::core {

template <class T>
inline constexpr int32_t kDtypeOf =
    device::kFormatOf<T> == device::Format::bfloat16  ? ROPEKIT_BFLOAT16
    : device::kFormatOf<T> == device::Format::float16 ? ROPEKIT_FLOAT16
    : device::kFormatOf<T> == device::Format::float32 ? ROPEKIT_FLOAT32
    : device::kFormatOf<T> == device::Format::e4m3    ? ROPEKIT_FLOAT8_E4M3
    : device::kFormatOf<T> == device::Format::e5m2    ? ROPEKIT_FLOAT8_E5M2
                                                      : ROPEKIT_FLOAT64;

// Calls body(T{}) for the type that `dtype` names. The last of those listed stands for all others.
template <class First, class... Rest, class Body>
ROPEKIT_INLINE auto with_type(int32_t dtype, const Body& body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (dtype != kDtypeOf<First>) return with_type<Rest...>(dtype, body);
  }
  return body(First{});
}

template <class Body>
ROPEKIT_INLINE auto with_data_type(int32_t dtype, const Body& body) {
  return with_type<device::BFloat16, float, device::Float16, double>(dtype, body);
}

// A data type or FP8.
template <class Body>
ROPEKIT_INLINE auto with_storage_type(int32_t dtype, const Body& body) {
  return with_type<device::BFloat16, float, device::Float16, device::Float8E4M3, device::Float8E5M2,
                   double>(dtype, body);
}

template <class Real>
ROPEKIT_INLINE Real read_real(const void* address, int32_t dtype) {
  return with_data_type(dtype, [&]<class T>(T) {
    return static_cast<Real>(device::widen(*static_cast<const T*>(address)));
  });
}

template <class Real>
ROPEKIT_INLINE void write_real(void* address, int32_t dtype, Real value) {
  with_data_type(dtype, [&]<class T>(T) { *static_cast<T*>(address) = device::narrow<T>(value); });
}

}  // namespace ropekit::core
