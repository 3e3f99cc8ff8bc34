// Ways to choose when, and by which path, a kernel gets a value.
#pragma once

#include <type_traits>

#include "core/portable.hpp"

namespace ropekit::gpu {

// Unlike a load, this holds no register, and no later load waits for it.
ROPEKIT_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

// For data that is read once, and not soon.
ROPEKIT_INLINE void prefetch_to_l2([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Has the compiler compute `value` here, and not where it is first used.
template <class T>
ROPEKIT_INLINE void compute_now([[maybe_unused]] T value) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_pointer_v<T>) {
    asm volatile("" ::"l"(value));
  } else {
    asm volatile("" ::"r"(core::bit_cast<uint32_t>(value)));
  }
#endif
}
template <class... Values>
ROPEKIT_INLINE void compute_now(Values... values) {
  (compute_now(values), ...);
}

// For a kernel's parameter that each lane reads at another address. as_generic says why.
template <class T>
ROPEKIT_INLINE T load_parameter_by_lane(const T* parameter) {
  return *device::detail::as_generic(parameter);
}

}  // namespace ropekit::gpu
