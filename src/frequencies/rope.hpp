// The object behind the C ABI's opaque ropekit_rope.
#pragma once

#include <optional>

#include "core/rotation.hpp"

struct ropekit_rope {
  ropekit::core::Geometry geometry;
  ropekit::core::Spectrum short_context;

  // The frequencies of a call on a sequence of `seq_len` tokens, where 0 means "not given". Those
  // that have to be computed for this length are written to `scratch`.
  const ropekit::core::Spectrum& spectrum_for_call(
      int64_t seq_len, std::optional<ropekit::core::Spectrum>& scratch) const;
};
