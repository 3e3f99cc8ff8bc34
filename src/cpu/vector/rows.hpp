// One head's channels, read and written a vector at a time.
#pragma once

#include "core/problem.hpp"
#include "cpu/vector/simd.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Calls body(first, count) for each vector of [begin, end). Whole vectors get a constant count, so
// that their moves compile to single instructions.
template <class Real, class Body>
ROPEKIT_INLINE void for_vectors(size_t begin, size_t end, const Body& body) {
  const uint32_t rest = (end - begin) % kLanes<Real>;
  for (; begin != end - rest; begin += kLanes<Real>) body(begin, kLanes<Real>);
  if (rest > 0) body(begin, rest);
}

// Calls body(channel, count) for each vector of a head that lies outside the window.
template <class Real, class Body>
ROPEKIT_INLINE void for_other_channels(const core::Operand& operand, const Body& body) {
  for_vectors<Real>(0, operand.window_start, body);
  for_vectors<Real>(operand.window_start + operand.window_width, operand.head_size, body);
}

template <class T>
struct DenseRow {
  using Real = core::RealFor<T>;
  T* data;
  int64_t ahead = 0;  // in elements, to the row that is fetched while this one is worked on

  ROPEKIT_INLINE static DenseRow at(const void* data, int32_t /*dtype*/, int64_t first,
                                    int64_t /*stride*/, int64_t ahead = 0) {
    return {static_cast<T*>(const_cast<void*>(data)) + first, ahead};
  }

  [[nodiscard]] ROPEKIT_INLINE Vector<Real> read(size_t channel, uint32_t count) const {
    return load(data + channel, count);
  }
  ROPEKIT_INLINE void write(size_t channel, uint32_t count, Vector<Real> values) const {
    store(data + channel, count, values);
  }
  ROPEKIT_INLINE void prefetch(size_t channel, uint32_t count) const {
    prefetch_bytes(data + channel, ahead * int64_t{sizeof(T)}, count * sizeof(T));
  }
};

// A row of float32 or float64 that is only written, in whole lines, and not read again soon.
template <class T>
struct StreamedRow {
  T* data;

  ROPEKIT_INLINE void write(size_t channel, uint32_t /*count*/, Vector<T> values) const {
    stream(data + channel, values);
  }
  ROPEKIT_INLINE void prefetch(size_t /*channel*/, uint32_t /*count*/) const {}
};

// A row of any type and stride, chosen at run time.
template <class Arithmetic>
struct AnyRow {
  using Real = Arithmetic;
  void* data;
  int32_t dtype;
  int64_t first;  // in elements from `data`
  int64_t stride;

  ROPEKIT_INLINE static AnyRow at(const void* data, int32_t dtype, int64_t first, int64_t stride,
                                  int64_t /*ahead*/ = 0) {
    return {const_cast<void*>(data), dtype, first, stride};
  }

  [[nodiscard, gnu::noinline]] Vector<Real> read(size_t channel, uint32_t count) const {
    return core::with_data_type(dtype, [&]<class T>(T) {
      const T* from = static_cast<const T*>(data) + index_of(channel);
      if constexpr (std::is_same_v<core::RealFor<T>, Real>) {
        if (stride == 1) {
          return count == kLanes<Real> ? load(from, kLanes<Real>) : load(from, count);
        }
      }
      T gathered[kLanes<Real>] = {};
      for (uint32_t i = 0; i < count; ++i) gathered[i] = from[i * stride];
      Real values[kLanes<Real>];
      for (uint32_t i = 0; i < kLanes<Real>; ++i) {
        values[i] = static_cast<Real>(core::widen(gathered[i]));
      }
      return load(values, kLanes<Real>);
    });
  }

  [[gnu::noinline]] void write(size_t channel, uint32_t count, Vector<Real> values) const {
    core::with_cache_type(dtype, [&]<class T>(T) {
      T* to = static_cast<T*>(data) + index_of(channel);
      if constexpr (std::is_same_v<core::RealFor<T>, Real> && sizeof(T) > 1) {
        if (stride == 1) {
          return count == kLanes<Real> ? store(to, kLanes<Real>, values) : store(to, count, values);
        }
      }
      T narrowed[kLanes<Real>];
      for (uint32_t i = 0; i < kLanes<Real>; ++i) narrowed[i] = core::narrow<T>(values[i]);
      if (stride == 1 && count == kLanes<Real>) {
        std::memcpy(to, narrowed, sizeof narrowed);
        return;
      }
      for (uint32_t i = 0; i < count; ++i) to[i * stride] = narrowed[i];
    });
  }

  void prefetch(size_t /*channel*/, uint32_t /*count*/) const {}

  [[nodiscard]] ROPEKIT_INLINE int64_t index_of(size_t channel) const {
    return first + static_cast<int64_t>(channel) * stride;
  }
};

template <class Row>
ROPEKIT_INLINE Row row_of(const core::Heads& heads, int32_t dtype, core::Token token, uint32_t head,
                          int64_t ahead = 0) {
  return Row::at(heads.data, dtype, heads.token.at(token) + head * heads.head, heads.channel,
                 ahead);
}

// ---- A vector of pairs ----

template <class Real>
struct Pairs {
  Vector<Real> p;
  Vector<Real> q;
};

template <class Real, class Row>
ROPEKIT_INLINE Pairs<Real> read_adjacent(const Row& row, size_t channel, uint32_t count) {
  if constexpr (std::is_same_v<Row, DenseRow<core::BFloat16>>) {
    // A word holds a pair, and a bfloat16 is the upper half of a float: nothing need be shuffled.
    const auto words = load_bytes<Words>(row.data + channel, count * sizeof(uint32_t));
    return {core::bit_cast<Floats>(words << 16), core::bit_cast<Floats>(words & 0xffff0000U)};
  } else {
    const uint32_t in_first = core::least(2 * count, kLanes<Real>);
    Pairs<Real> pairs{row.read(channel, in_first), {}};
    if (2 * count > in_first) pairs.q = row.read(channel + in_first, 2 * count - in_first);
    unzip(pairs.p, pairs.q, kEachLane<Vector<Real>>);
    return pairs;
  }
}

template <class Real, class Row>
ROPEKIT_INLINE void write_adjacent(const Row& row, size_t channel, uint32_t count,
                                   Pairs<Real> pairs) {
  if constexpr (std::is_same_v<Row, DenseRow<core::BFloat16>>) {
    store_bytes(row.data + channel, count * sizeof(uint32_t),
                round_to_bfloat16(pairs.p) >> 16 | (round_to_bfloat16(pairs.q) & 0xffff0000U));
  } else {
    const uint32_t in_first = core::least(2 * count, kLanes<Real>);
    zip(pairs.p, pairs.q, kEachLane<Vector<Real>>);
    row.write(channel, in_first, pairs.p);
    if (2 * count > in_first) row.write(channel + in_first, 2 * count - in_first, pairs.q);
  }
}

template <class Real, class Row>
ROPEKIT_INLINE void write_split(const Row& row, size_t of_p, size_t of_q, uint32_t count,
                                Pairs<Real> pairs) {
  if constexpr (std::is_same_v<Row, DenseRow<core::BFloat16>>) {
    const auto [p, q] = narrow_both_to_bfloat16(pairs.p, pairs.q, kEachLane<Floats>);
    store_bytes(row.data + of_p, count * sizeof(uint16_t), p);
    store_bytes(row.data + of_q, count * sizeof(uint16_t), q);
  } else {
    row.write(of_p, count, pairs.p);
    row.write(of_q, count, pairs.q);
  }
}

// ---- Channels that stay as they are ----

// Copies the channels of a head that `whole` or the window leaves unchanged. It copies bits, so
// that a NaN keeps its payload.
[[gnu::noinline]] inline void copy_unchanged(const core::Operand& operand, int32_t dtype,
                                             core::Token token, uint32_t head, bool whole) {
  if (operand.in_place || operand.out.data == nullptr) return;
  core::with_data_type(dtype, [&]<class T>(T) {
    const T* in = operand.in.row<T>(token, head);
    T* out = operand.out.row<T>(token, head);
    const auto copy = [&](uint32_t begin, uint32_t end) {
      if (begin < end && operand.in.channel == 1 && operand.out.channel == 1) {
        std::memcpy(out + begin, in + begin, (end - begin) * sizeof(T));
        return;
      }
      for (uint32_t channel = begin; channel < end; ++channel) {
        std::memcpy(out + channel * operand.out.channel, in + channel * operand.in.channel,
                    sizeof(T));
      }
    };
    copy(0, operand.window_start);
    copy(operand.window_start + (whole ? 0 : operand.window_width), operand.head_size);
  });
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
