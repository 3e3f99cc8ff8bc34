// Vectors of the instruction set being compiled, and their moves to and from memory. This is the
// only file with intrinsics. Everything in this folder lives in that instruction set's namespace.
#pragma once

#include <utility>

#include "core/dtypes.hpp"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ROPEKIT_INLINE_LAMBDA __attribute__((always_inline))

namespace ropekit::cpu::ROPEKIT_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

inline constexpr size_t kLineBytes = 64;

template <class Element, int kCount>
struct VectorOf {
  using type [[gnu::vector_size(sizeof(Element) * kCount)]] = Element;
};

template <class Real>
inline constexpr uint32_t kLanes = kVectorBytes / sizeof(Real);
template <class Real>
using Vector = typename VectorOf<Real, kLanes<Real>>::type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
// One vector's worth of 16-bit values, before widening.
using Halves = VectorOf<uint16_t, kLanes<float>>::type;

// Keeps the compiler from loading a vector again for each of its uses, or merging its store
// with the instruction that made it.
template <class V>
ROPEKIT_INLINE void keep_in_register([[maybe_unused]] V& values) {
#if defined(__AVX2__)
  asm("" : "+v"(values));
#endif
}

template <class T>
ROPEKIT_INLINE Floats widen_halves(Halves halves) {
  constexpr bool kBrain = std::is_same_v<T, device::BFloat16>;
#if defined(__AVX512F__)
  const auto bits = core::bit_cast<__m256i>(halves);
  return kBrain ? core::bit_cast<Floats>(
                      core::bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits)) << 16)
                : _mm512_maskz_cvtph_ps(0xffff, bits);
#elif defined(__AVX2__)
  const auto bits = core::bit_cast<__m128i>(halves);
  if (!kBrain) return _mm256_cvtph_ps(bits);
  // The load does the broadcast, which leaves one shuffle. Shuffles and shifts bound this loop.
  const Words picks{0x01008080, 0x03028080, 0x05048080, 0x07068080,
                    0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  return core::bit_cast<Floats>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), core::bit_cast<__m256i>(picks)));
#elif defined(__aarch64__)
  return kBrain ? core::bit_cast<Floats>(vshll_n_u16(core::bit_cast<uint16x4_t>(halves), 16))
                : core::bit_cast<Floats>(vcvt_f32_f16(core::bit_cast<float16x4_t>(halves)));
#else
  if (kBrain) return core::bit_cast<Floats>(__builtin_convertvector(halves, Words) << 16);
  Floats wide{};
  for (uint32_t i = 0; i < kLanes<float>; ++i) wide[i] = device::widen(static_cast<T>(halves[i]));
  return wide;
#endif
}

// In the upper half of each word. AVX512-BF16 has an instruction for this, but it flushes
// subnormals.
ROPEKIT_INLINE Words round_to_bfloat16(Floats values) {
  const auto bits = core::bit_cast<Words>(values);
  // NOLINTNEXTLINE(misc-redundant-expression)
  const auto is_number = values == values;
  const Words nan = Words{} + 0x7fff0000U;
#if defined(__AVX2__)
  const Words down = is_number ? bits + 0x7fffU : nan;
#endif
#if defined(__AVX512F__)
  const auto ties_down = core::bit_cast<__m512i>(down);
  const __mmask16 odd =
      _mm512_test_epi32_mask(core::bit_cast<__m512i>(bits), _mm512_set1_epi32(0x10000));
  return core::bit_cast<Words>(
      _mm512_mask_add_epi32(ties_down, odd, ties_down, _mm512_set1_epi32(1)));
#elif defined(__AVX2__)
  const auto odd = core::bit_cast<__m256i>(bits & 0x10000U);
  return down - core::bit_cast<Words>(_mm256_cmpgt_epi32(odd, _mm256_setzero_si256()));
#else
  return is_number ? device::detail::add_rounding<16>(bits) : nan;
#endif
}

template <class T>
ROPEKIT_INLINE Halves narrow_to_halves(Floats values) {
  if constexpr (std::is_same_v<T, device::BFloat16>) {
    const Words words = round_to_bfloat16(values) >> 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
    const auto both = core::bit_cast<__m256i>(words);
    return core::bit_cast<Halves>(
        _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#elif defined(__aarch64__)
    return core::bit_cast<Halves>(vmovn_u32(core::bit_cast<uint32x4_t>(words)));
#else
    return __builtin_convertvector(words, Halves);
#endif
  } else {
#if defined(__AVX512F__)
    return core::bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return core::bit_cast<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return core::bit_cast<Halves>(vcvt_f16_f32(core::bit_cast<float32x4_t>(values)));
#else
    Halves halves{};
    for (uint32_t i = 0; i < kLanes<float>; ++i) {
      halves[i] = static_cast<uint16_t>(device::narrow<T>(values[i]));
    }
    return halves;
#endif
  }
}

// Each word holds a lane of `a`, and above it that of `b`.
ROPEKIT_INLINE Words interleave_as_bfloat16(Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Both are rounded at once in lanes of 16 bits, and NaNs are left to a branch.
  if (!core::unlikely(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)) != 0)) {
    const auto x = core::bit_cast<__m256i>(a);
    const auto y = core::bit_cast<__m256i>(b);
    const __m256i kept = _mm256_blend_epi16(_mm256_srli_epi32(x, 16), y, 0b10101010);
    const __m256i dropped = _mm256_blend_epi16(x, _mm256_slli_epi32(y, 16), 0b10101010);
    // The average's top bit is the carry of dropped + 0x7fff + odd.
    const __m256i bias = (kept & _mm256_set1_epi16(1)) | _mm256_set1_epi16(0x7ffe);
    return core::bit_cast<Words>(
        _mm256_add_epi16(kept, _mm256_srli_epi16(_mm256_avg_epu16(dropped, bias), 15)));
  }
#endif
  return round_to_bfloat16(a) >> 16 | (round_to_bfloat16(b) & 0xffff0000U);
}

// One shuffle of two vectors costs half as much as narrowing each.
template <size_t... kLane>
ROPEKIT_INLINE std::pair<Halves, Halves> narrow_both_to_bfloat16(Floats a, Floats b,
                                                                 std::index_sequence<kLane...>) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i by_lane = _mm256_shuffle_epi8(
      core::bit_cast<__m256i>(interleave_as_bfloat16(a, b)),
      _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100)));
  const __m256i both = _mm256_permute4x64_epi64(by_lane, 0b11011000);
  return {core::bit_cast<Halves>(_mm256_castsi256_si128(both)),
          core::bit_cast<Halves>(_mm256_extracti128_si256(both, 1))};
#else
  constexpr size_t kCount = sizeof...(kLane);
  const auto both = __builtin_shufflevector(core::bit_cast<Vector<uint16_t>>(round_to_bfloat16(a)),
                                            core::bit_cast<Vector<uint16_t>>(round_to_bfloat16(b)),
                                            (2 * kLane + 1)..., (2 * (kCount + kLane) + 1)...);
  return {__builtin_shufflevector(both, both, kLane...),
          __builtin_shufflevector(both, both, (kCount + kLane)...)};
#endif
}

// The values that a store to a 16-bit `dtype` and a load would give. Other types change nothing.
template <class Values>
ROPEKIT_INLINE Values round_to_dtype(int32_t dtype, Values values) {
  if constexpr (std::is_same_v<Values, Floats>) {
    if (dtype == ROPEKIT_BFLOAT16) {
      return core::bit_cast<Floats>(round_to_bfloat16(values) & 0xffff0000U);
    }
    if (dtype == ROPEKIT_FLOAT16) {
      return widen_halves<device::Float16>(narrow_to_halves<device::Float16>(values));
    }
  }
  return values;
}

// How a vector of T lies in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Halves, Vector<device::Real<T>>>;

// Moves only the first `bytes`, and zeroes the rest: the next page may be unreadable.
template <class Raw>
ROPEKIT_INLINE Raw load_bytes(const void* from, size_t bytes) {
  Raw raw{};
#if defined(__AVX512F__)
  if (bytes < sizeof raw) {
    const __m512i masked = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
    std::memcpy(&raw, &masked, sizeof raw);
    return raw;
  }
#endif
  std::memcpy(&raw, from, bytes);
  return raw;
}

template <class Raw>
ROPEKIT_INLINE void store_bytes(void* to, size_t bytes, Raw raw) {
#if defined(__AVX512F__)
  if (bytes < sizeof raw) {
    const uint64_t mask = (uint64_t{1} << bytes) - 1;
    if constexpr (sizeof raw == 64) _mm512_mask_storeu_epi8(to, mask, core::bit_cast<__m512i>(raw));
    if constexpr (sizeof raw == 32) _mm256_mask_storeu_epi8(to, mask, core::bit_cast<__m256i>(raw));
    return;
  }
#endif
  std::memcpy(to, &raw, bytes);
}

// Stores past the caches, without first reading the line. `to` must be aligned to a vector, and
// finish_streaming must follow before another thread looks.
template <class V>
ROPEKIT_INLINE void stream(void* to, V values) {
#if defined(__AVX2__)
  __m256i pieces[sizeof values / sizeof(__m256i)];
  std::memcpy(pieces, &values, sizeof values);
  auto* next = static_cast<__m256i*>(to);
  for (const __m256i piece : pieces) _mm256_stream_si256(next++, piece);
#else
  std::memcpy(to, &values, sizeof values);
#endif
}

ROPEKIT_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Asks for the lines of `bytes` bytes that lie `distance` from `base`, which need not be mapped.
ROPEKIT_INLINE void prefetch_bytes(const void* base, int64_t distance, size_t bytes) {
  for (size_t line = 0; line < bytes; line += kLineBytes) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(base) + distance + line;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
  }
}

// `count` consecutive elements, at most a vector's worth. Missing lanes are zero.
template <class T>
ROPEKIT_INLINE Vector<device::Real<T>> load(const T* from, uint32_t count) {
  const auto raw = load_bytes<Stored<T>>(from, count * sizeof(T));
  if constexpr (sizeof(T) == 2) {
    return widen_halves<T>(raw);
  } else {
    return raw;
  }
}

template <class T>
ROPEKIT_INLINE void store(T* to, uint32_t count, Vector<device::Real<T>> values) {
  if constexpr (sizeof(T) == 2) {
    Halves halves = narrow_to_halves<T>(values);
    keep_in_register(halves);  // AMD's CPUs are slow to convert straight to memory
    store_bytes(to, count * sizeof(T), halves);
  } else {
    store_bytes(to, count * sizeof(T), values);
  }
}

template <class V>
inline constexpr auto kEachLane = std::make_index_sequence<sizeof(V) / sizeof(V{}[0])>{};

// One vector of the elements at two places, half from each.
template <class T, size_t... kLane>
ROPEKIT_INLINE Floats load_split(const T* low, const T* high, std::index_sequence<kLane...>) {
  using Part = typename VectorOf<std::conditional_t<sizeof(T) == 2, uint16_t, float>,
                                 kLanes<float> / 2>::type;
  Part first;
  Part second;
  std::memcpy(&first, low, sizeof first);
  std::memcpy(&second, high, sizeof second);
  const Stored<T> raw = __builtin_shufflevector(first, second, kLane...);
  if constexpr (sizeof(T) == 2) {
    return widen_halves<T>(raw);
  } else {
    return raw;
  }
}

template <class T, size_t... kLane>
ROPEKIT_INLINE void store_split(T* low, T* high, Floats values, std::index_sequence<kLane...>) {
  Stored<T> raw;
  if constexpr (sizeof(T) == 2) {
    raw = narrow_to_halves<T>(values);
  } else {
    raw = values;
  }
  const auto first = __builtin_shufflevector(raw, raw, kLane...);
  const auto second = __builtin_shufflevector(raw, raw, (sizeof...(kLane) + kLane)...);
  std::memcpy(low, &first, sizeof first);
  std::memcpy(high, &second, sizeof second);
}

// From (x0 y0 x1 y1 ...) across both vectors to (x0 x1 ...) and (y0 y1 ...).
template <class V, size_t... kLane>
ROPEKIT_INLINE void unzip(V& a, V& b, std::index_sequence<kLane...>) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Floats>) {  // g++ would take four of the slowest shuffles
    const auto in_order = [](Floats by_lane) ROPEKIT_INLINE_LAMBDA {
      return core::bit_cast<Floats>(_mm256_permute4x64_pd(_mm256_castps_pd(by_lane), 0b11011000));
    };
    const V odd = in_order(_mm256_shuffle_ps(a, b, 0b11011101));
    a = in_order(_mm256_shuffle_ps(a, b, 0b10001000));
    b = odd;
    return;
  }
#endif
  const V even = __builtin_shufflevector(a, b, (2 * kLane)...);
  b = __builtin_shufflevector(a, b, (2 * kLane + 1)...);
  a = even;
}

template <class V, size_t... kLane>
ROPEKIT_INLINE void zip(V& a, V& b, std::index_sequence<kLane...>) {
  constexpr size_t kCount = sizeof...(kLane);
  const V low = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kCount)...);
  b = __builtin_shufflevector(a, b, (kCount / 2 + kLane / 2 + kLane % 2 * kCount)...);
  a = low;
}

template <class V, size_t... kLane>
ROPEKIT_INLINE V swap_neighbours(V values, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(values, values, (kLane ^ 1)...);
}

template <class V, size_t... kLane>
ROPEKIT_INLINE V swap_halves(V values, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(values, values, (kLane ^ sizeof...(kLane) / 2)...);
}

// The upper half of `a`, and then that of `b`.
template <class V, size_t... kLane>
ROPEKIT_INLINE V upper_halves(V a, V b, std::index_sequence<kLane...>) {
  constexpr size_t kHalf = sizeof...(kLane) / 2;
  return __builtin_shufflevector(a, b, (kLane + kHalf + kLane / kHalf * kHalf)...);
}

// (a0 a2 ... b1 b3 ...)
template <class V, size_t... kLane>
ROPEKIT_INLINE V even_then_odd(V a, V b, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane + 2 * kLane / sizeof...(kLane))...);
}

template <class V, size_t... kLane>
ROPEKIT_INLINE V lane_numbers(std::index_sequence<kLane...>) {
  return V{kLane...};
}

// Zeroes the lanes from `count` on.
template <class V>
ROPEKIT_INLINE V first_lanes(V values, uint32_t count) {
  const auto limit = static_cast<std::remove_reference_t<decltype(values[0])>>(count);
  return lane_numbers<V>(kEachLane<V>) < limit ? values : V{};
}

template <class V, size_t... kLane>
ROPEKIT_INLINE auto add_halves(V values, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(values, values, kLane...) +
         __builtin_shufflevector(values, values, (sizeof...(kLane) + kLane)...);
}

template <class Real, class V>
ROPEKIT_INLINE Real sum_of_lanes(V values) {
  constexpr size_t kCount = sizeof(V) / sizeof(Real);
  if constexpr (kCount == 2) {
    return values[0] + values[1];
  } else if constexpr (kCount == 4) {
    return (values[0] + values[2]) + (values[1] + values[3]);
  } else {
    return sum_of_lanes<Real>(add_halves(values, std::make_index_sequence<kCount / 2>{}));
  }
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
