// Rotates the heads of one token by columns: each pass takes the same vector of every head, and
// keeps its rotations in registers. Unlike a loop along each head, it costs nothing per head.
#pragma once

#include "cpu/vector/rotate.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Interleaved pairs can stay as they lie, if their rotations are zipped instead. A pair of bfloat16
// is one word, and needs no shuffles in any case.
template <class T>
ROPEKIT_INLINE constexpr bool zips_rotations(bool interleaved) {
  return interleaved && !std::is_same_v<T, device::BFloat16>;
}

// A few heads do not repay the start of a pass, and a loop along each head is as fast if it is long
// and all whole vectors.
template <class T>
ROPEKIT_INLINE bool prefers_columns(bool interleaved, uint32_t pairs, uint32_t heads) {
  return sizeof(T) <= sizeof(float) && heads >= 4 &&
         (zips_rotations<T>(interleaved) || pairs % kLanes<float> != 0 ||
          pairs < 4 * kLanes<float>);
}

template <bool kInterleaved, class T>
class Columns {
 public:
  // The span must hold at least a vector.
  ROPEKIT_INLINE Columns(const Span<float>& span, const Run<T>& run) : span_(span), run_(run) {}

  ROPEKIT_INLINE void rotate() const {
    const size_t last = span_.pairs - kCount;
    const bool overlaps = last % kCount != 0;
    const size_t end = overlaps ? last / kCount * kCount : span_.pairs;
#pragma GCC unroll 1
    for (size_t pair = 0; pair != end; pair += kCount) pass(column_at(pair));
    if (overlaps) pass(column_at(end), column_at(last));
  }

 private:
  static constexpr uint32_t kCount = kLanes<float>;
  static constexpr int64_t kColumnBytes = 2 * sizeof(T) * kCount;
  static constexpr PairFormat kFormat{kInterleaved, kInterleaved, ROPEKIT_NO_DTYPE};

  struct Column {
    size_t pair;
    device::Rotation<Floats> by;
  };

  [[nodiscard]] ROPEKIT_INLINE Column column_at(size_t pair) const {
    device::Rotation<Floats> by = span_.by.get(pair, kCount);
    if (zips_rotations<T>(kInterleaved)) {
      zip(by.x_from_x, by.y_from_y, kEachLane<Floats>);
      zip(by.x_from_y, by.y_from_x, kEachLane<Floats>);
    }
    return {pair, by};
  }

  // With zipped rotations, x and y stand for the first and the second vector in memory.
  [[nodiscard]] ROPEKIT_INLINE Pairs<float> read(DenseRow<T> in, const Column& column) const {
    if (!zips_rotations<T>(kInterleaved))
      return read_and_rotate(kFormat, span_, column.pair, kCount, in, column.by);
    const size_t channel = span_.interleaved + 2 * column.pair;
    return {combine(in.read(channel, kCount), column.by.x_from_x, column.by.x_from_y),
            combine(in.read(channel + kCount, kCount), column.by.y_from_y, column.by.y_from_x)};
  }

  ROPEKIT_INLINE static Floats combine(Floats own, Floats own_factor, Floats partner_factor) {
    keep_in_register(own);
    return device::detail::combine(own, own_factor, swap_neighbours(own, kEachLane<Floats>),
                                   partner_factor, device::KeepPrecision{});
  }

  ROPEKIT_INLINE void write(DenseRow<T> out, const Column& column, Pairs<float> values) const {
    if (!zips_rotations<T>(kInterleaved))
      return write_pairs(kFormat, span_, column.pair, kCount, values, out);
    const size_t channel = span_.interleaved + 2 * column.pair;
    out.write(channel, kCount, values.x);
    out.write(channel + kCount, kCount, values.y);
  }

  // What a pass prefetches for each head. Memory is fastest in its own order, so where the heads
  // leave no gaps, the passes prefetch one stretch after another and not their own columns.
  [[nodiscard]] ROPEKIT_INLINE DenseRows<T> to_prefetch(const DenseRows<T>& rows, size_t pair,
                                                        int64_t columns) const {
    const bool has_gaps = rows.step != int64_t{2 * sizeof(T)} * span_.pairs;
    const size_t passed = 2 * pair * (has_gaps ? 1 : run_.rows);
    return {{rows.first.data + span_.interleaved,
             rows.first.ahead + static_cast<int64_t>(passed * sizeof(T))},
            has_gaps ? rows.step : columns * kColumnBytes};
  }

  // All of a head's columns are read before any is written, so they may overlap.
  template <class... Each>
  ROPEKIT_INLINE void pass(const Each... columns) const {
    const size_t pairs[] = {columns.pair...};
    DenseRows<T> ins = run_.in;
    DenseRows<T> outs = run_.out;
    DenseRows<T> later_ins = to_prefetch(ins, pairs[0], sizeof...(columns));
    DenseRows<T> later_outs = to_prefetch(outs, pairs[0], sizeof...(columns));
    for (uint32_t rows = run_.rows; rows > 0; --rows) {
      later_ins.next().prefetch(0, sizeof...(columns) * 2 * kCount);
      later_outs.next().prefetch(0, sizeof...(columns) * 2 * kCount);
      const DenseRow<T> in = ins.next();
      const DenseRow<T> out = outs.next();
      [&](const auto... results)
          ROPEKIT_INLINE_LAMBDA { (write(out, columns, results), ...); }(read(in, columns)...);
    }
  }

  // Copies, since a store to the data might otherwise be a store to them.
  const Span<float> span_;
  const Run<T> run_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
