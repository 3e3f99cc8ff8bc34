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

// Fewer do not repay the start of a pass.
inline constexpr uint32_t kMinHeadsForColumns = 4;

// Without a norm, a loop along each head is as fast if it is long and all whole vectors.
template <class T>
ROPEKIT_INLINE bool prefers_columns(bool interleaved, uint32_t pairs, uint32_t heads) {
  return sizeof(T) <= sizeof(float) && heads >= kMinHeadsForColumns &&
         (zips_rotations<T>(interleaved) || pairs % kLanes<float> != 0 ||
          pairs < 4 * kLanes<float>);
}

// `In` is DenseRows, or NormalizedRows whose heads share their gains.
template <bool kInterleaved, class T, class In>
class Columns {
 public:
  // The span must hold at least a vector.
  ROPEKIT_INLINE Columns(const Span<float>& span, const Run<T, In>& run) : span_(span), run_(run) {}

  // A rest of pairs takes a last column that overlaps the one before it.
  ROPEKIT_INLINE void rotate() const {
    const size_t rest = span_.pairs % kCount;
    const size_t end = rest == 0 ? span_.pairs : span_.pairs - rest - kCount;
#pragma GCC unroll 1
    for (size_t pair = 0; pair != end; pair += kCount) pass(column_at(pair));
    if (rest > kCount / 2) return pass(column_at(end), column_at(span_.pairs - kCount));
    if (rest > 0) pass(column_at(end), last_half_column());
  }

 private:
  static constexpr uint32_t kCount = kLanes<float>;
  static constexpr int64_t kColumnBytes = 2 * sizeof(T) * kCount;
  static constexpr bool kZips = zips_rotations<T>(kInterleaved);
  static constexpr bool kHasNorm = std::is_same_v<In, NormalizedRows<T>>;

  // With zipped rotations, x and y stand for the first and the second vector in memory.
  struct Column {
    size_t pair;
    device::Rotation<Floats> by;
    Pairs<float> gains;
  };

  // Half as many pairs, with both of their channels in one vector.
  struct HalfColumn {
    size_t pair;
    Floats own_factor;
    Floats partner_factor;
    Floats gains;
  };

  [[nodiscard]] ROPEKIT_INLINE Column column_at(size_t pair) const {
    Column column{pair, span_.by.get(pair, kCount)};
    if (kZips) {
      zip(column.by.x_from_x, column.by.y_from_y, kEachLane<Floats>);
      zip(column.by.x_from_y, column.by.y_from_x, kEachLane<Floats>);
    }
    if constexpr (kHasNorm) column.gains = read(run_.in.gains.first, column);
    return column;
  }

  [[nodiscard]] ROPEKIT_INLINE HalfColumn last_half_column() const {
    const device::Rotation<Floats> by = span_.by.get(span_.pairs - kCount, kCount);
    const auto as_in_memory = [](Floats of_x, Floats of_y) ROPEKIT_INLINE_LAMBDA {
      if (!kInterleaved) return upper_halves(of_x, of_y, kEachLane<Floats>);
      zip(of_x, of_y, kEachLane<Floats>);
      return of_y;
    };
    HalfColumn column{span_.pairs - kCount / 2, as_in_memory(by.x_from_x, by.y_from_y),
                      as_in_memory(by.x_from_y, by.y_from_x)};
    if constexpr (kHasNorm) column.gains = read(run_.in.gains.first, column);
    return column;
  }

  template <class Row>
  [[nodiscard]] ROPEKIT_INLINE Pairs<float> read(Row row, const Column& column) const {
    const size_t channel = span_.interleaved + 2 * column.pair;
    if (kZips) return {row.read(channel, kCount), row.read(channel + kCount, kCount)};
    if (kInterleaved) return read_interleaved<float>(row, channel, kCount);
    return {row.read(span_.half[0] + column.pair, kCount),
            row.read(span_.half[1] + column.pair, kCount)};
  }

  template <class Row>
  [[nodiscard]] ROPEKIT_INLINE Floats read(Row row, const HalfColumn& column) const {
    if (kInterleaved) return row.read(span_.interleaved + 2 * column.pair, kCount);
    return load_split(row.data + span_.half[0] + column.pair,
                      row.data + span_.half[1] + column.pair, kEachLane<Floats>);
  }

  ROPEKIT_INLINE static Floats normalized(Floats values, float inverse_rms, Floats gains) {
    if (kHasNorm) return device::normalize(values, inverse_rms, gains);
    keep_in_register(values);
    return values;
  }

  // For a vector that holds both channels of its pairs.
  ROPEKIT_INLINE static Floats combine(Floats own, Floats own_factor, Floats partner_factor) {
    const Floats partner = kInterleaved ? swap_neighbours(own, kEachLane<Floats>)
                                        : swap_halves(own, kEachLane<Floats>);
    return device::detail::combine(own, own_factor, partner, partner_factor,
                                   device::KeepPrecision{});
  }

  ROPEKIT_INLINE static Pairs<float> result(const Column& column, Pairs<float> values,
                                            float inverse_rms) {
    const Floats x = normalized(values.x, inverse_rms, column.gains.x);
    const Floats y = normalized(values.y, inverse_rms, column.gains.y);
    if (!kZips) return device::rotate(Pairs<float>{x, y}, column.by);
    return {combine(x, column.by.x_from_x, column.by.x_from_y),
            combine(y, column.by.y_from_y, column.by.y_from_x)};
  }

  ROPEKIT_INLINE static Floats result(const HalfColumn& column, Floats values, float inverse_rms) {
    return combine(normalized(values, inverse_rms, column.gains), column.own_factor,
                   column.partner_factor);
  }

  ROPEKIT_INLINE void write(DenseRow<T> out, const Column& column, Pairs<float> values) const {
    constexpr PairFormat kFormat{kInterleaved, kInterleaved, ROPEKIT_NO_DTYPE};
    if (!kZips) return write_pairs(kFormat, span_, column.pair, kCount, values, out);
    const size_t channel = span_.interleaved + 2 * column.pair;
    out.write(channel, kCount, values.x);
    out.write(channel + kCount, kCount, values.y);
  }

  ROPEKIT_INLINE void write(DenseRow<T> out, const HalfColumn& column, Floats values) const {
    if (kInterleaved) return out.write(span_.interleaved + 2 * column.pair, kCount, values);
    store_split(out.data + span_.half[0] + column.pair, out.data + span_.half[1] + column.pair,
                values, std::make_index_sequence<kCount / 2>{});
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
    DenseRows<T> ins;
    [[maybe_unused]] DenseRows<T> for_later;
    if constexpr (kHasNorm) {
      ins = run_.in.data;
      for_later = run_.in.for_later[pairs[0] / kCount % run_.in.for_later.size()];
    } else {
      ins = run_.in;
    }
    DenseRows<T> outs = run_.out;
    DenseRows<T> later_ins = to_prefetch(ins, pairs[0], sizeof...(columns));
    DenseRows<T> later_outs = to_prefetch(outs, pairs[0], sizeof...(columns));
    for (size_t row = 0; row < run_.rows; ++row) {
      float inverse_rms = 1;
      if constexpr (kHasNorm) {
        inverse_rms = run_.in.inverse_rms[row];
        for_later.next().prefetch(0, 1);
      }
      later_ins.next().prefetch(0, sizeof...(columns) * 2 * kCount);
      later_outs.next().prefetch(0, sizeof...(columns) * 2 * kCount);
      const DenseRow<T> in = ins.next();
      const DenseRow<T> out = outs.next();
      [&](const auto... results) ROPEKIT_INLINE_LAMBDA {
        (write(out, columns, results), ...);
      }(result(columns, read(in, columns), inverse_rms)...);
    }
  }

  // Copies, since a store to the data might otherwise be a store to them.
  const Span<float> span_;
  const Run<T, In> run_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
