// What lets one source compile for the host, for nvcc with no flags, and for NVRTC, which has no
// standard library.
#pragma once

#if !defined(__CUDACC_RTC__)
#include <cmath>
#include <cstdint>
#include <cstring>
#endif

// Always inlined: a program may compile these for several CPU instruction sets, and the linker
// would be free to give every caller the AVX-512 copy of an ordinary inline function.
#if defined(__CUDACC__)
#define ROPEKIT_INLINE __host__ __device__ __forceinline__
#elif !defined(ROPEKIT_INLINE)
#define ROPEKIT_INLINE [[gnu::always_inline]] inline
#endif

#if defined(__CUDA_ARCH__)
#define ROPEKIT_UNROLL _Pragma("unroll")
#define ROPEKIT_NO_UNROLL _Pragma("unroll 1")
#else
#define ROPEKIT_UNROLL
#define ROPEKIT_NO_UNROLL
#endif

namespace ropekit::device {

#if defined(__CUDACC_RTC__)
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using int32_t = int;
using int64_t = long long;
#endif

namespace detail {

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <bool kCondition, class IfTrue, class IfFalse>
struct Choice {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Conditional = typename Choice<kCondition, IfTrue, IfFalse>::Type;

template <class To, class From>
ROPEKIT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// Constant-memory loads serialise when lanes read different addresses. Through a generic pointer to
// a kernel's parameter, they are one coalesced load.
template <class T>
ROPEKIT_INLINE const T* as_generic(const T* parameter) {
#if defined(__CUDA_ARCH__)
  asm("" : "+l"(parameter));
#endif
  return parameter;
}

// A product that is rounded before it is used. nvcc would otherwise fuse it with a later sum, and
// change the bits. A host compiler needs -ffp-contract=off for the same promise.
template <class A, class B>
ROPEKIT_INLINE auto multiply(A a, B b) {
#if defined(__CUDA_ARCH__)
  if constexpr (kSame<decltype(a * b), float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

// Fused on a GPU, and never on the host, since not every x86 CPU can fuse.
template <class Value>
ROPEKIT_INLINE Value multiply_add(Value a, Value b, Value c) {
#if defined(__CUDA_ARCH__)
  return ::fma(a, b, c);
#else
  return a * b + c;
#endif
}

}  // namespace detail
}  // namespace ropekit::device
