#include "frequencies/rope.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"

namespace ropekit::frequencies {
namespace {

// A language model shares one falling series of frequencies among its axes, and counts text on all
// of them. An image model starts the series again on the next axis, and has no text to count.
bool is_axial(const Settings& settings) {
  const std::vector<int32_t>& axes = settings.axes;
  const std::vector<double>& inv_freq = settings.inv_freq;
  for (size_t pair = 1; pair < std::min(axes.size(), inv_freq.size()); ++pair) {
    const bool restarts =
        inv_freq[pair] != 0 && std::abs(inv_freq[pair]) >= std::abs(inv_freq[pair - 1]);
    if (restarts && axes[pair] != axes[pair - 1]) return true;
  }
  return settings.axial_widths.size() > 1;
}

core::Geometry make_geometry(const Settings& settings, const std::vector<int32_t>& axes) {
  core::Geometry geometry{.head_dim = settings.head_dim,
                          .window = settings.window,
                          .needs_positions = is_axial(settings)};
  geometry.window.rotary_dim = settings.rotary_dim();
  for (size_t pair = 0; pair < axes.size(); ++pair) {
    geometry.axis_of_pair.at(pair) = static_cast<uint8_t>(axes[pair]);
    geometry.axis_count = std::max(geometry.axis_count, axes[pair] + 1);
  }
  return geometry;
}

core::Frequencies frequencies_at(const Settings& settings, int64_t seq_len) {
  const std::vector<double> radians = frequencies_of(settings, seq_len);
  const double gain = amplitude_of(settings, seq_len);
  const auto finite = [](double value) { return std::isfinite(value); };
  core::require(std::all_of(radians.begin(), radians.end(), finite) && finite(gain) &&
                    finite(softmax_factor(settings.scaling)),
                "theta ", settings.theta, " with the \"", settings.scaling.name(),
                "\" scaling overflows float64");
  return core::make_frequencies(radians, gain);
}

}  // namespace
}  // namespace ropekit::frequencies

using ropekit::core::Frequencies;
using ropekit::core::require;
namespace frequencies = ropekit::frequencies;

ropekit_rope::ropekit_rope(frequencies::Settings given)
    : settings(complete_settings(std::move(given))),
      axes(axes_of(settings)),
      geometry(frequencies::make_geometry(settings, axes)),
      short_context(frequencies::frequencies_at(settings, 0)),
      short_context_length(frequencies::short_context_length(settings.scaling)) {
  if (settings.scaling.is(ROPEKIT_SCALING_LONGROPE)) {
    long_context = frequencies::frequencies_at(settings, INT64_MAX);
  }
}

const Frequencies& ropekit_rope::frequencies_for_call(int64_t seq_len,
                                                      std::optional<Frequencies>& scratch) const {
  require(seq_len >= 0, "seq_len must be positive, but got ", seq_len);
  if (short_context_length == 0) return short_context;
  require(seq_len != 0, "seq_len is required: the frequencies of rope_type \"",
          settings.scaling.name(), "\" depend on the whole sequence's length");
  if (seq_len <= short_context_length) return short_context;
  if (long_context) return *long_context;
  return scratch.emplace(frequencies::frequencies_at(settings, seq_len));
}

int64_t ropekit_rope::max_length_for_call(int64_t seq_len) const {
  if (seq_len <= short_context_length || short_context_length == 0) return short_context_length;
  return long_context ? 0 : seq_len;
}
