// A norm's sums and weights on a GPU.
//
// A head's sum is a balanced tree over its pairs: first within a thread, then by shuffles along x.
// The tree is the same at every packet width, so a token's bits do not depend on the batch size.
#pragma once

#include <cmath>

#include "cuda/seat.hpp"

namespace ropekit::cuda {

template <int kCount, class Term>
ROPEKIT_INLINE auto tree_sum(const Term& term, int first = 0) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return tree_sum<kCount / 2>(term, first) + tree_sum<kCount / 2>(term, first + kCount / 2);
  }
}

template <class T, int kWidth>
ROPEKIT_INLINE auto sum_of_squares(const Share<T, kWidth>& data, bool adjacent) {
  core::RealFor<T> values[2 * kWidth];
  data.unpack(values);
  return tree_sum<kWidth>([&](int pair) {
    const auto [p, q] = pair_of(values, pair, adjacent);
    return std::fma(p, p, q * q);
  });
}

// If any norm spans heads, q, k and v each have blocks of their own.
template <class Call>
ROPEKIT_INLINE bool block_is_across_heads(const Call& call, Dim3 block) {
  const Tiling& tiling = call.tiling;
  if (!tiling.sums_across_heads) return false;
  const uint32_t first_row = row_block_of(tiling, block) * tiling.row_steps * tiling.block_rows;
  return call.norm(operand_of_row<true>(tiling, first_row)).across_heads;
}

// A norm across heads goes on through shared memory. Each row posts its sum, and after a barrier
// every thread adds up the rows of its token.
template <class Sum>
class RowSums {
 public:
  ROPEKIT_INLINE RowSums(const Tiling& tiling, const Where& where)
      : where_(where),
        rows_(where.shared_at<Sum>(tiling.sums_at) + where.thread.z * where.block_size.y) {}

  ROPEKIT_INLINE void post(Sum sum) const {
    if (where_.thread.x == 0) rows_[where_.thread.y] = sum;
  }

  [[nodiscard]] ROPEKIT_INLINE Sum total() const {
    constexpr uint32_t kRun = 16;  // two levels, so that rounding errors do not pile up
    Sum sum{};
    ROPEKIT_NO_UNROLL
    for (uint32_t first = 0; first < where_.block_size.y; first += kRun) {
      const uint32_t end = core::least(first + kRun, where_.block_size.y);
      Sum run = rows_[first];
      ROPEKIT_NO_UNROLL
      for (uint32_t row = first + 1; row < end; ++row) run += rows_[row];
      sum += run;
    }
    return sum;
  }

 private:
  const Where& where_;
  Sum* rows_;
};

template <int kWidth, class Real>
ROPEKIT_INLINE void load_weights(const core::Norm& norm, uint32_t head, Spots spots,
                                 Real (&weights)[2 * kWidth]) {
  core::with_data_type(norm.dtype, [&]<class Weight>(Weight) {
    const Weight* row = static_cast<const Weight*>(norm.weight) + head * norm.head;
    Share<Weight, kWidth>::load(row, norm.channel, spots).unpack(weights);
  });
}

template <class Real, int kCount>
ROPEKIT_INLINE void normalise(Real (&values)[kCount], const Real (&weights)[kCount],
                              Real weight_offset, Real scale) {
  const Real scaled_offset = weight_offset * scale;
  ROPEKIT_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] *= std::fma(weights[i], scale, scaled_offset);
}

}  // namespace ropekit::cuda
