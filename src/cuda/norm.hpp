// A norm's sums and weights on a GPU. Sums meet in shared memory and are added in a fixed order.
#pragma once

#include "cuda/seat.hpp"

namespace ropekit::cuda {

// Each thread posts one Sum per head. After a barrier (and add_rows, and another barrier, if any
// norm spans heads) every thread can read the total under its own root.
template <class Sum>
class Sums {
 public:
  ROPEKIT_INLINE Sums(const Tiling& tiling, const Where& where)
      : where_(where),
        tiling_(tiling),
        row_(where.thread.z * where.block_size.y + where.thread.y) {}

  ROPEKIT_INLINE void post(uint32_t head, Sum sum) const { posts(head)[where_.thread.x] = sum; }

  ROPEKIT_INLINE void add_rows() const {
    if (where_.thread.x != 0) return;
    Sum sum{};
    for (uint32_t head = 0; head < tiling_.heads_per_thread; ++head) {
      sum += add(posts(head), where_.block_size.x);
    }
    where_.shared_at<Sum>(tiling_.row_sums_at)[row_] = sum;
  }

  [[nodiscard]] ROPEKIT_INLINE Sum total(const core::Norm& norm, uint32_t head) const {
    const Sum* rows = where_.shared_at<Sum>(tiling_.row_sums_at) + (row_ - where_.thread.y);
    return add(norm.across_heads ? rows : posts(head),
               norm.across_heads ? where_.block_size.y : where_.block_size.x);
  }

 private:
  [[nodiscard]] ROPEKIT_INLINE Sum* posts(uint32_t head) const {
    const Dim3 size = where_.block_size;
    return where_.shared_at<Sum>(tiling_.sums_at) + (head * size.z * size.y + row_) * size.x;
  }

  ROPEKIT_INLINE static Sum add(const Sum* terms, uint32_t count) {
    Sum sum{};
    uint32_t i = 0;
    ROPEKIT_NO_UNROLL
    for (; i + 4 <= count; i += 4) sum += (terms[i] + terms[i + 1]) + (terms[i + 2] + terms[i + 3]);
    ROPEKIT_NO_UNROLL
    for (; i < count; ++i) sum += terms[i];
    return sum;
  }

  const Where& where_;
  const Tiling& tiling_;
  uint32_t row_;
};

// weight + weight_offset, for the channels at `spots`.
template <int kWidth, class Real>
ROPEKIT_INLINE void load_weights(const core::Norm& norm, uint32_t head, Spots spots,
                                 Real (&weights)[2 * kWidth]) {
  core::with_data_type(norm.dtype, [&]<class Weight>(Weight) {
    const Weight* row = static_cast<const Weight*>(norm.weight) + head * norm.head;
    Share<Weight, kWidth>::load(row, norm.channel, spots).unpack(weights);
  });
  ROPEKIT_UNROLL
  for (Real& weight : weights) weight += static_cast<Real>(norm.weight_offset);
}

}  // namespace ropekit::cuda
