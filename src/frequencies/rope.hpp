// The object behind the C ABI's opaque ropekit_rope.
#pragma once

#include <optional>
#include <vector>

#include "core/frequencies.hpp"
#include "frequencies/settings.hpp"

struct ropekit_rope {
  explicit ropekit_rope(ropekit::frequencies::Settings given);

  ropekit::frequencies::Settings settings;  // completed
  std::vector<int32_t> axes;
  ropekit::core::Geometry geometry;
  ropekit::core::Frequencies short_context;
  int64_t short_context_length;                            // 0 where the length never matters
  std::optional<ropekit::core::Frequencies> long_context;  // where all longer sequences share one

  // The frequencies of a call on a sequence of `seq_len` tokens, where 0 means "not given". Those
  // that have to be computed for this length are written to `scratch`.
  const ropekit::core::Frequencies& frequencies_for_call(
      int64_t seq_len, std::optional<ropekit::core::Frequencies>& scratch) const;
  // The longest sequence that has those frequencies, or 0 if all longer ones have them too.
  [[nodiscard]] int64_t max_length_for_call(int64_t seq_len) const;
};
