// One head's channels, read and written a vector at a time.
#pragma once

#include "core/problem.hpp"
#include "cpu/vector/simd.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

template <class T>
struct DenseRow {
  using Real = core::RealFor<T>;
  T* data;

  [[nodiscard]] ROPEKIT_INLINE Vector<Real> read(uint32_t channel, uint32_t count) const {
    return load(data + channel, count);
  }
  ROPEKIT_INLINE void write(uint32_t channel, uint32_t count, Vector<Real> values) const {
    store(data + channel, count, values);
  }
};

// A row of any type and stride, chosen at run time.
template <class Real>
struct AnyRow {
  void* data;
  int32_t dtype;
  int64_t first;  // in elements from `data`
  int64_t stride;

  ROPEKIT_INLINE static AnyRow of(const core::Heads& heads, int32_t dtype, core::Token token,
                                  uint32_t head) {
    return {heads.data, dtype, heads.token.at(token) + head * heads.head, heads.channel};
  }

  [[nodiscard, gnu::noinline]] Vector<Real> read(uint32_t channel, uint32_t count) const {
    return core::with_data_type(dtype, [&]<class T>(T) {
      const T* from = static_cast<const T*>(data) + (first + channel * stride);
      if constexpr (std::is_same_v<core::RealFor<T>, Real>) {
        if (stride == 1)
          return count == kLanes<Real> ? load(from, kLanes<Real>) : load(from, count);
      }
      Vector<Real> values{};
      for (uint32_t i = 0; i < count; ++i)
        values[i] = static_cast<Real>(core::widen(from[i * stride]));
      return values;
    });
  }

  [[gnu::noinline]] void write(uint32_t channel, uint32_t count, Vector<Real> values) const {
    core::with_cache_type(dtype, [&]<class T>(T) {
      T* to = static_cast<T*>(data) + (first + channel * stride);
      if constexpr (std::is_same_v<core::RealFor<T>, Real> && sizeof(T) > 1) {
        if (stride == 1) {
          return count == kLanes<Real> ? store(to, kLanes<Real>, values) : store(to, count, values);
        }
      }
      T narrowed[kLanes<Real>];
      for (uint32_t i = 0; i < kLanes<Real>; ++i) narrowed[i] = core::narrow<T>(values[i]);
      for (uint32_t i = 0; i < count; ++i) to[i * stride] = narrowed[i];
    });
  }
};

// Calls body(first, count) for each vector of [begin, end). Whole vectors get a constant count, so
// that their moves compile to single instructions.
template <class Real, class Body>
ROPEKIT_INLINE void for_vectors(uint32_t begin, uint32_t end, const Body& body) {
  for (; begin + kLanes<Real> <= end; begin += kLanes<Real>) body(begin, kLanes<Real>);
  if (begin < end) body(begin, end - begin);
}

// Copies bits, so that a NaN keeps its payload.
template <class T>
ROPEKIT_INLINE void copy_channels(const T* in, int64_t in_stride, T* out, int64_t out_stride,
                                  uint32_t begin, uint32_t end) {
  if (begin >= end) return;
  if (in_stride == 1 && out_stride == 1) {
    std::memcpy(out + begin, in + begin, (end - begin) * sizeof(T));
    return;
  }
  for (uint32_t channel = begin; channel < end; ++channel) {
    std::memcpy(out + channel * out_stride, in + channel * in_stride, sizeof(T));
  }
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
