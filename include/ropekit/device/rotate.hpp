// The rotation. A Value is a float or a double; on the host it may also be a vector of them.
#pragma once

#include "ropekit/device/angles.hpp"

namespace ropekit::device {

// The 2x2 matrix that a Pair is multiplied by.
template <class Value>
struct Rotation {
  Value x_from_x;
  Value x_from_y;
  Value y_from_y;
  Value y_from_x;

  // The backward pass. Tables may be learned or scaled, so this need not be the inverse.
  [[nodiscard]] ROPEKIT_INLINE Rotation transposed() const {
    return {x_from_x, y_from_x, y_from_y, x_from_y};
  }
};

// For tables with a value for each output channel.
template <class Value>
ROPEKIT_INLINE Rotation<Value> rotation_by(const CosSin<Value>& of_x, const CosSin<Value>& of_y) {
  return {of_x.cos, -of_x.sin, of_y.cos, of_y.sin};
}

template <class Value>
ROPEKIT_INLINE Rotation<Value> rotation_by(const CosSin<Value>& angle) {
  return rotation_by(angle, angle);
}

// What happens to each product before the sum. PyTorch's x * cos + rotate_half(x) * sin rounds it
// to the data's type, which is RoundTo<T>.
struct KeepPrecision {
  template <class Value>
  ROPEKIT_INLINE Value operator()(Value value) const {
    return value;
  }
};

template <class T>
struct RoundTo {
  ROPEKIT_INLINE Real<T> operator()(Real<T> value) const { return round_to<T>(value); }
};

namespace detail {

// Two rounded products and one rounded sum, so that every processor gives the same bits.
template <class Value, class Round>
ROPEKIT_INLINE Value combine(Value own, Value own_factor, Value partner, Value partner_factor,
                             const Round& round) {
  return round(multiply(own, own_factor)) + round(multiply(partner, partner_factor));
}

}  // namespace detail

template <class Value, class Round = KeepPrecision>
ROPEKIT_INLINE Pair<Value> rotate(const Pair<Value>& pair, const Rotation<Value>& by,
                                  const Round& round = {}) {
  return {detail::combine(pair.x, by.x_from_x, pair.y, by.x_from_y, round),
          detail::combine(pair.y, by.y_from_y, pair.x, by.y_from_x, round)};
}

// Rotates an unpacked Fragment in place. rotation_of(i) gives the Rotation of its pair i. The pairs
// are read in one pairing and written in the other.
template <class Value, int kCount, class RotationOf, class Round = KeepPrecision>
ROPEKIT_INLINE void rotate(Value (&values)[kCount], Pairing from, Pairing to,
                           const RotationOf& rotation_of, const Round& round = {}) {
  constexpr int kPairs = kCount / 2;
  Pair<Value> pairs[kPairs];
  ROPEKIT_UNROLL
  for (int i = 0; i < kPairs; ++i)
    pairs[i] = rotate(pair_of(values, from, i), rotation_of(i), round);
  ROPEKIT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Value interleaved = i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y;
    const Value half = i < kPairs ? pairs[i % kPairs].x : pairs[i % kPairs].y;
    values[i] = to == Pairing::half ? half : interleaved;
  }
}

template <class Value, int kCount, class RotationOf, class Round = KeepPrecision>
ROPEKIT_INLINE void rotate(Value (&values)[kCount], Pairing pairing, const RotationOf& rotation_of,
                           const Round& round = {}) {
  rotate(values, pairing, pairing, rotation_of, round);
}

#if defined(__CUDACC__)
// For a pair whose x is in the lane without the bit `distance`, and whose y is in the lane with it.
// Each lane gets its own new value. All lanes of `mask` must call this together.
template <class Value, class Round = KeepPrecision>
__device__ __forceinline__ Value rotate_across_lanes(Value own, int distance,
                                                     const Rotation<Value>& by, uint32_t mask = ~0U,
                                                     const Round& round = {}) {
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  const bool is_y = (lane & distance) != 0;
  return detail::combine(own, is_y ? by.y_from_y : by.x_from_x,
                         __shfl_xor_sync(mask, own, distance), is_y ? by.y_from_x : by.x_from_y,
                         round);
}
#endif

}  // namespace ropekit::device
