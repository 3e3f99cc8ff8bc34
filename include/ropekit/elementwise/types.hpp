// The element types of a graph, beside float, double, int16_t, int32_t and int64_t.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ropekit/device/numbers.hpp"
#include "ropekit/ropekit.h"

// Marks a function that an element-wise graph may call, on the CPU or on a GPU.
#ifdef __CUDACC__
#define ROPEKIT_OPERATION __host__ __device__ __forceinline__
#else
#define ROPEKIT_OPERATION __attribute__((always_inline)) inline
#endif

namespace ropekit::elementwise {

// These two only store a value. Cast them to float for arithmetic.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class Part>
struct Complex {
  Part real;
  Part imag;
};

namespace detail {

template <class T>
inline constexpr int32_t kDType = std::is_same_v<T, float>              ? ROPEKIT_FLOAT32
                                  : std::is_same_v<T, Float16>          ? ROPEKIT_FLOAT16
                                  : std::is_same_v<T, BFloat16>         ? ROPEKIT_BFLOAT16
                                  : std::is_same_v<T, double>           ? ROPEKIT_FLOAT64
                                  : std::is_same_v<T, int16_t>          ? ROPEKIT_INT16
                                  : std::is_same_v<T, int32_t>          ? ROPEKIT_INT32
                                  : std::is_same_v<T, int64_t>          ? ROPEKIT_INT64
                                  : std::is_same_v<T, Complex<Float16>> ? ROPEKIT_COMPLEX32
                                  : std::is_same_v<T, Complex<float>>   ? ROPEKIT_COMPLEX64
                                                                        : ROPEKIT_NO_DTYPE;

}  // namespace detail
}  // namespace ropekit::elementwise

namespace ropekit::device {
template <>
inline constexpr Format kFormatOf<elementwise::Float16> = Format::float16;
template <>
inline constexpr Format kFormatOf<elementwise::BFloat16> = Format::bfloat16;
}  // namespace ropekit::device
