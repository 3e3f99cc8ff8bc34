// What code that is compiled for both the host and the device needs.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined: the CPU kernels are built once per instruction set, and the linker would be free
// to give all of them the AVX-512 copy of an ordinary inline function.
#if defined(__CUDACC__)
#define ROPEKIT_INLINE __host__ __device__ __forceinline__
#else
#define ROPEKIT_INLINE [[gnu::always_inline]] inline
#endif

#if defined(__CUDA_ARCH__)
#define ROPEKIT_UNROLL _Pragma("unroll")
#define ROPEKIT_NO_UNROLL _Pragma("unroll 1")
#else
#define ROPEKIT_UNROLL
#define ROPEKIT_NO_UNROLL
#endif

namespace ropekit::core {

#if defined(__CUDA_ARCH__)
inline constexpr bool kOnDevice = true;
#else
inline constexpr bool kOnDevice = false;
#endif

template <class To, class From>
ROPEKIT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
ROPEKIT_INLINE constexpr T least(T a, T b) {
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
  if constexpr (sizeof value == 4) asm("" : "+r"(value));
  if constexpr (sizeof value == 8) asm("" : "+l"(value));
#endif
  return value;
}

// Keeps a rare branch out of the straight path.
ROPEKIT_INLINE bool rarely(bool condition) { return __builtin_expect(condition, false) != 0; }

// Division by a run-time constant as a multiplication, exact for numerators below 2^31.
struct Divider {
  uint32_t divisor = 1;
  uint32_t multiplier = uint32_t{1} << 31;
  uint32_t shift = 31;

  ROPEKIT_INLINE static Divider by(int64_t value) {
    const auto divisor = static_cast<uint32_t>(value > 1 ? value : 1);
    uint32_t shift = 31;
    while ((uint64_t{1} << (shift - 31)) < divisor) ++shift;
    return {divisor, static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, divisor)),
            shift};
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t quotient(uint32_t n) const {
    return static_cast<uint32_t>(uint64_t{n} * multiplier >> shift);
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t remainder(uint32_t n) const {
    return n - quotient(n) * divisor;
  }
};

}  // namespace ropekit::core
