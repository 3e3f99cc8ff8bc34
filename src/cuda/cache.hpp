// The write to a paged cache on a GPU.
#pragma once

#include "core/problem.hpp"
#include "cuda/packet.hpp"

namespace ropekit::cuda {

// Stores values / scale, rounded once to the cache's type. `at` is the page and the row.
template <int kWidth, class Real>
ROPEKIT_INLINE void write_cache(const core::Cache& cache, core::Token at, uint32_t head,
                                Spots spots, Real (&values)[2 * kWidth]) {
  const auto scale = static_cast<Real>(cache.scale);
  if (core::rarely(scale != 1)) {
    ROPEKIT_UNROLL
    for (Real& value : values) value /= scale;
  }
  core::with_cache_type(cache.dtype, [&]<class Cached>(Cached) {
    Share<Cached, kWidth>::pack(values).store(cache.rows.row<Cached>(at, head), cache.rows.channel,
                                              spots);
  });
}

}  // namespace ropekit::cuda
