// Moves rows of any type and stride into scratch memory, and out of it.
#pragma once

#include "cpu/vector/rows.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Calls body(rows) with DenseRows if vectors can be loaded from the rows whole, and else with them.
template <class Real, class Body>
ROPEKIT_INLINE void with_fastest_rows(const AnyRows<Real>& rows, uint32_t width, const Body& body) {
  const bool is_dense = with_vector_type<Real>(rows.first.dtype, [&]<class T>(T) {
    if (rows.first.stride != sizeof(T) || width < kLanes<Real>) return false;
    body(DenseRows<T>{{rows.first.template element<T>(0), rows.ahead}, rows.step});
    return true;
  });
  if (!is_dense) body(rows);
}

// `from` and `to` must not overlap.
template <class Real, class From, class To>
ROPEKIT_INLINE void convert_rows(uint32_t rows, uint32_t width, const From from, const To to) {
  constexpr bool kIsDense =
      !std::is_same_v<From, AnyRows<Real>> && !std::is_same_v<To, AnyRows<Real>>;
  for (int64_t row = 0; row < rows; ++row) {
    const auto convert = [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
      from[row].prefetch(channel, kLanes<Real>);
      to[row].prefetch(channel, kLanes<Real>);
      to[row].write(channel, count, from[row].read(channel, count));
    };
    if constexpr (kIsDense) {
      for_whole_vectors<Real>(width, convert);
    } else {
      for_vectors<Real>(0, width, convert);
    }
  }
}

template <class Real>
[[gnu::noinline]] void widen_rows(uint32_t rows, uint32_t width, const AnyRows<Real>& from,
                                  const DenseRows<Real>& to) {
  with_fastest_rows(from, width, [&](const auto& known) ROPEKIT_INLINE_LAMBDA {
    convert_rows<Real>(rows, width, known, to);
  });
}

template <class Real>
[[gnu::noinline]] void narrow_rows(uint32_t rows, uint32_t width, const DenseRows<Real>& from,
                                   const AnyRows<Real>& to) {
  with_fastest_rows(to, width, [&](const auto& known) ROPEKIT_INLINE_LAMBDA {
    convert_rows<Real>(rows, width, from, known);
  });
}

// Sets each vector of `to` to change(the vector of `from`, row, channel, count). The two may be
// the same rows.
template <class Real, class Change>
ROPEKIT_INLINE void map_rows(uint32_t rows, uint32_t width, const DenseRows<Real> from,
                             const DenseRows<Real> to, const Change& change) {
  for (int64_t row = 0; row < rows; ++row) {
    map_vectors<Real>(
        width,
        [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
          return change(from[row].read(channel, count), row, channel, count);
        },
        [&](size_t channel, uint32_t count, Vector<Real> values)
            ROPEKIT_INLINE_LAMBDA { to[row].write(channel, count, values); });
  }
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
