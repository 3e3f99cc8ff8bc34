// One head's channels, read and written a vector at a time.
#pragma once

#include <array>

#include "core/problem.hpp"
#include "cpu/vector/simd.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Of pairs, channels or heads.
struct Range {
  uint32_t begin;
  uint32_t end;

  [[nodiscard]] ROPEKIT_INLINE uint32_t size() const { return end - begin; }
};

// Calls body(first, count) for each vector of [begin, end). Whole vectors get a constant count, so
// that their moves compile to single instructions.
template <class Real, class Body>
ROPEKIT_INLINE void for_vectors(size_t begin, size_t end, const Body& body) {
  const uint32_t rest = (end - begin) % kLanes<Real>;
  for (; begin != end - rest; begin += kLanes<Real>) body(begin, kLanes<Real>);
  if (rest > 0) body(begin, rest);
}

// These two cover a size of at least a vector with whole vectors alone, since partial moves are
// slow: the last vector overlaps the one before it. The first is for work that may be repeated.
template <class Real, class Body>
ROPEKIT_INLINE void for_whole_vectors(size_t size, const Body& body) {
  for (size_t first = 0; first < size; first += kLanes<Real>)
    body(core::min(first, size - kLanes<Real>), kLanes<Real>);
}

// Calls write(first, count, read(first, count)). It may work in place, since the last vector is
// read before anything is written.
template <class Real, class Read, class Write>
ROPEKIT_INLINE void map_whole_vectors(size_t size, const Read& read, const Write& write) {
  const size_t last = size - kLanes<Real>;
  const auto of_last = read(last, kLanes<Real>);
  for (size_t first = 0; first < last; first += kLanes<Real>)
    write(first, kLanes<Real>, read(first, kLanes<Real>));
  write(last, kLanes<Real>, of_last);
}

// The same for any size.
template <class Real, class Read, class Write>
ROPEKIT_INLINE void map_vectors(size_t size, const Read& read, const Write& write) {
  if (size >= kLanes<Real>) return map_whole_vectors<Real>(size, read, write);
  write(0, size, read(0, size));
}

// Returns body(T{}) if `dtype` is a type whose vectors load as Reals, and else false.
template <class Real, class Body>
ROPEKIT_INLINE bool with_vector_type(int32_t dtype, const Body& body) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == ROPEKIT_BFLOAT16) return body(device::BFloat16{});
    if (dtype == ROPEKIT_FLOAT16) return body(device::Float16{});
  }
  return dtype == core::kDtypeOf<Real> && body(Real{});
}

// Calls body(channel, count) for each vector of a head that lies outside the window.
template <class Real, class Body>
ROPEKIT_INLINE void for_other_channels(const core::Operand& operand, const Body& body) {
  for_vectors<Real>(0, operand.window_start, body);
  for_vectors<Real>(operand.window_start + operand.window_width, operand.head_size, body);
}

template <class T>
struct DenseRow {
  using Real = device::Real<T>;
  T* data;
  int64_t ahead = 0;  // in bytes, to the row that is fetched while this one is worked on

  ROPEKIT_INLINE static DenseRow at(const char* data, int32_t /*dtype*/, int64_t /*stride*/,
                                    int64_t ahead = 0) {
    return {reinterpret_cast<T*>(const_cast<char*>(data)), ahead};
  }

  [[nodiscard]] ROPEKIT_INLINE Vector<Real> read(size_t channel, uint32_t count) const {
    return load(data + channel, count);
  }
  ROPEKIT_INLINE void write(size_t channel, uint32_t count, Vector<Real> values) const {
    store(data + channel, count, values);
  }
  ROPEKIT_INLINE void prefetch(size_t channel, uint32_t count) const {
    prefetch_bytes(data + channel, ahead, count * sizeof(T));
  }
};

// Rows that lie evenly apart.
template <class T>
struct DenseRows {
  DenseRow<T> first;
  int64_t step;  // in bytes

  ROPEKIT_INLINE DenseRow<T> operator[](int64_t row) const {
    return {reinterpret_cast<T*>(reinterpret_cast<char*>(first.data) + row * step), first.ahead};
  }
  [[nodiscard]] ROPEKIT_INLINE DenseRows from(size_t channel) const {
    return {{first.data + channel, first.ahead}, step};
  }
  // Returns the first row, and drops it.
  ROPEKIT_INLINE DenseRow<T> next() { return std::exchange(first, (*this)[1]); }
};

// Rows that give their RMS norm when they are read.
template <class T>
struct NormalizedRows {
  using Real = device::Real<T>;
  DenseRows<T> data;
  DenseRows<Real> gains;
  const Real* inverse_rms;
  // Memory that later steps need: a line of each is prefetched with every row. Their copies would
  // only wait for it, while these rows are bound by arithmetic.
  std::array<DenseRows<T>, 3> for_later;

  struct Row {
    DenseRow<T> data;
    DenseRow<Real> gains;
    Real inverse_rms;

    [[nodiscard]] ROPEKIT_INLINE Vector<Real> read(size_t channel, uint32_t count) const {
      return device::normalize(data.read(channel, count), inverse_rms, gains.read(channel, count));
    }
    ROPEKIT_INLINE void prefetch(size_t channel, uint32_t count) const {
      data.prefetch(channel, count);
    }
  };
  ROPEKIT_INLINE Row next() {
    for (DenseRows<T>& lines : for_later) lines.next().prefetch(0, 1);
    return {data.next(), gains.next(), *inverse_rms++};
  }
};

// The heads of one token, or a tile's tokens in one head.
template <class T, class In = DenseRows<T>>
struct Run {
  uint32_t rows;
  In in;
  DenseRows<T> out;
  uint32_t rotation_step = 0;
  bool streams = false;  // `out` may be written as StreamedRows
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
  char* data;
  int32_t dtype;
  int64_t stride;  // in bytes

  ROPEKIT_INLINE static AnyRow at(const char* data, int32_t dtype, int64_t stride,
                                  int64_t /*ahead*/ = 0) {
    return {const_cast<char*>(data), dtype, stride};
  }

  [[nodiscard, gnu::noinline]] Vector<Real> read(size_t channel, uint32_t count) const {
    return core::with_storage_type(dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<device::Real<T>, Real> && sizeof(T) > 1) {
        if (stride == sizeof(T)) {
          return count == kLanes<Real> ? load(element<T>(channel), kLanes<Real>)
                                       : load(element<T>(channel), count);
        }
      }
      T gathered[kLanes<Real>] = {};
      for (uint32_t i = 0; i < count; ++i) gathered[i] = *element<T>(channel + i);
      Real values[kLanes<Real>];
      for (uint32_t i = 0; i < kLanes<Real>; ++i)
        values[i] = static_cast<Real>(device::widen(gathered[i]));
      return load(values, kLanes<Real>);
    });
  }

  [[gnu::noinline]] void write(size_t channel, uint32_t count, Vector<Real> values) const {
    core::with_storage_type(dtype, [&]<class T>(T) {
      T* to = element<T>(channel);
      if constexpr (std::is_same_v<device::Real<T>, Real> && sizeof(T) > 1) {
        if (stride == sizeof(T)) {
          return count == kLanes<Real> ? store(to, kLanes<Real>, values) : store(to, count, values);
        }
      }
      T narrowed[kLanes<Real>];
      for (uint32_t i = 0; i < kLanes<Real>; ++i) narrowed[i] = device::narrow<T>(values[i]);
      if (stride == sizeof(T) && count == kLanes<Real>) {
        std::memcpy(to, narrowed, sizeof narrowed);
        return;
      }
      for (uint32_t i = 0; i < count; ++i) *element<T>(channel + i) = narrowed[i];
    });
  }

  void prefetch(size_t /*channel*/, uint32_t /*count*/) const {}

  template <class T>
  [[nodiscard]] ROPEKIT_INLINE T* element(size_t channel) const {
    return reinterpret_cast<T*>(data + static_cast<int64_t>(channel) * stride);
  }
};

template <class Real>
struct AnyRows {
  AnyRow<Real> first;
  int64_t step;  // in bytes
  int64_t ahead = 0;

  ROPEKIT_INLINE AnyRow<Real> operator[](int64_t row) const {
    return {first.data + row * step, first.dtype, first.stride};
  }
};

template <class Row>
ROPEKIT_INLINE Row row_of(const core::View& view, core::Token token, uint32_t head,
                          int64_t ahead = 0) {
  return Row::at(view.at(token, head), view.dtype, view.channel, ahead);
}

// One with null data if the values are not given.
template <class Row>
ROPEKIT_INLINE Row row_of(const core::SharedValues& values, uint32_t head) {
  return Row::at(values.data + head * values.head, values.dtype, values.channel);
}

// ---- A vector of pairs ----

template <class Real>
using Pairs = device::Pair<Vector<Real>>;

template <class Real, class Row>
ROPEKIT_INLINE Pairs<Real> read_interleaved(const Row& row, size_t channel, uint32_t count) {
  if constexpr (std::is_same_v<Row, DenseRow<device::BFloat16>>) {
    // A word holds a pair, and a bfloat16 is the upper half of a float: nothing need be shuffled.
    const auto words = load_bytes<Words>(row.data + channel, count * sizeof(uint32_t));
    return {core::bit_cast<Floats>(words << 16), core::bit_cast<Floats>(words & 0xffff0000U)};
  } else {
    const uint32_t in_first = core::min(2 * count, kLanes<Real>);
    Pairs<Real> pairs{row.read(channel, in_first), {}};
    if (2 * count > in_first) pairs.y = row.read(channel + in_first, 2 * count - in_first);
    unzip(pairs.x, pairs.y, kEachLane<Vector<Real>>);
    return pairs;
  }
}

template <class Real, class Row>
ROPEKIT_INLINE void write_interleaved(const Row& row, size_t channel, uint32_t count,
                                      Pairs<Real> pairs) {
  if constexpr (std::is_same_v<Row, DenseRow<device::BFloat16>>) {
    store_bytes(row.data + channel, count * sizeof(uint32_t),
                interleave_as_bfloat16(pairs.x, pairs.y));
  } else {
    const uint32_t in_first = core::min(2 * count, kLanes<Real>);
    zip(pairs.x, pairs.y, kEachLane<Vector<Real>>);
    row.write(channel, in_first, pairs.x);
    if (2 * count > in_first) row.write(channel + in_first, 2 * count - in_first, pairs.y);
  }
}

template <class Real, class Row>
ROPEKIT_INLINE void write_half(const Row& row, size_t of_x, size_t of_y, uint32_t count,
                               Pairs<Real> pairs) {
  if constexpr (std::is_same_v<Row, DenseRow<device::BFloat16>>) {
    const auto [x, y] = narrow_both_to_bfloat16(pairs.x, pairs.y, kEachLane<Floats>);
    store_bytes(row.data + of_x, count * sizeof(uint16_t), x);
    store_bytes(row.data + of_y, count * sizeof(uint16_t), y);
  } else {
    row.write(of_x, count, pairs.x);
    row.write(of_y, count, pairs.y);
  }
}

// ---- Channels that stay as they are ----

// Copies a head's channels outside the window, or with `whole` all of them. It copies bits, so that
// a NaN keeps its payload.
[[gnu::noinline]] inline void copy_unchanged(const core::Operand& operand, core::Token token,
                                             uint32_t head, bool whole) {
  const core::View& result = operand.outputs[core::kResult].rows;
  if (operand.in_place || result.data == nullptr) return;
  core::with_data_type(result.dtype, [&]<class T>(T) {
    const char* in = operand.in.at(token, head);
    char* out = result.at(token, head);
    const auto copy = [&](uint32_t begin, uint32_t end) {
      if (begin < end && operand.in.channel == sizeof(T) && result.channel == sizeof(T)) {
        std::memcpy(out + begin * sizeof(T), in + begin * sizeof(T), (end - begin) * sizeof(T));
        return;
      }
      for (uint32_t channel = begin; channel < end; ++channel) {
        std::memcpy(out + channel * result.channel, in + channel * operand.in.channel, sizeof(T));
      }
    };
    copy(0, operand.window_start);
    copy(operand.window_start + (whole ? 0 : operand.window_width), operand.head_size);
  });
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
