// Small helpers for code that is compiled for both the host and the device.
#pragma once

#include "ropekit/device/portable.hpp"

namespace ropekit::core {

using device::detail::bit_cast;

template <class T>
ROPEKIT_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ROPEKIT_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Hides from the device compiler where a value came from, so that it is not computed again in
// another form or at a later place.
template <class T>
ROPEKIT_INLINE T opaque(T value) {
#if defined(__CUDA_ARCH__)
  if constexpr (device::detail::kSame<T, float>) {
    asm("" : "+f"(value));
  } else if constexpr (device::detail::kSame<T, double>) {
    asm("" : "+d"(value));
  } else if constexpr (sizeof value == 4) {
    asm("" : "+r"(value));
  } else {
    asm("" : "+l"(value));
  }
#endif
  return value;
}

// Lets a GPU's access skip the test of which memory the address is in.
template <class T>
ROPEKIT_INLINE T* in_global_memory(T* address) {
#if defined(__CUDA_ARCH__)
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// Keeps a rare branch out of the straight path.
ROPEKIT_INLINE bool unlikely(bool condition) { return __builtin_expect(condition, false) != 0; }

}  // namespace ropekit::core
