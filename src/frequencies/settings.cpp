#include "frequencies/settings.hpp"

#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "core/frequencies.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

int64_t total_axial_width(const Settings& settings) {
  const auto& widths = settings.axial_widths;
  require(settings.axes.empty() && settings.inv_freq.empty() &&
              settings.scaling.is(ROPEKIT_SCALING_DEFAULT),
          "axial widths set the axes and the frequencies, so they can't be given with axes, "
          "inv_freq or a scaling");
  require(widths.size() <= core::kMaxAxes, "widths must name at most ", core::kMaxAxes,
          " axes, but names ", widths.size());
  int64_t total = 0;
  for (const int64_t width : widths) {
    require(width > 0 && width % 2 == 0 && width / 2 <= core::kMaxPairs,
            "widths count channels, and each must be even and in [2, ", 2 * core::kMaxPairs,
            "], but got ", width);
    total += width;
  }
  return total;
}

void complete_window(Settings& settings) {
  ropekit_window& window = settings.window;
  if (!settings.axial_widths.empty()) {
    const int64_t total = total_axial_width(settings);
    if (settings.head_dim == 0) settings.head_dim = total;
    if (window.rotary_dim == 0) window.rotary_dim = total;
    require(window.rotary_dim == total, "rotary_dim must be the sum of the axial widths, ", total,
            ", but got ", settings.rotary_dim());
  }
  require(settings.head_dim > 0 && settings.head_dim <= kMaxHeadDim, "head_dim must be in [1, ",
          kMaxHeadDim, "], but got ", settings.head_dim);
  window = core::complete_window(window, settings.head_dim, "head_dim");
  if (window.rotary_dim == 0) window.rotary_dim = ROPEKIT_NO_ROTATION;
  require(window.rotary_dim / 2 <= core::kMaxPairs, "a Rope takes a rotary_dim up to ",
          2 * core::kMaxPairs, ", but got ", window.rotary_dim, "; wider windows need tables");
}

void check_one_per_pair(const char* name, size_t count, int64_t rotary_dim) {
  require(count == 0 || std::cmp_equal(count, rotary_dim / 2), name,
          " must have one value per pair, ", rotary_dim / 2, " for rotary_dim ", rotary_dim,
          ", but has ", count);
}

void complete_attention_factor(Settings& settings) {
  double& gain = settings.attention_factor;
  require(gain >= 0 && std::isfinite(gain),
          "attention_factor must be positive and finite, but got ", gain);
  // Beside a scaling, even 1 would contradict the amplitude that the scaling computes.
  if (gain == 1 && settings.scaling.is(ROPEKIT_SCALING_DEFAULT)) gain = 0;
  require(gain == 0 || !settings.inv_freq.empty(), "attention_factor is ", gain,
          ", and needs inv_freq; YaRN and LongRoPE take theirs inside the scaling");
}

}  // namespace

Settings complete_settings(Settings settings) {
  complete_window(settings);
  const int64_t rotary_dim = settings.rotary_dim();

  check_one_per_pair("axes", settings.axes.size(), rotary_dim);
  for (const int32_t axis : settings.axes) {
    require(axis >= 0 && axis < core::kMaxAxes, "axes must hold values in [0, ", core::kMaxAxes,
            "), but holds ", axis);
  }

  check_one_per_pair("inv_freq", settings.inv_freq.size(), rotary_dim);
  if (settings.inv_freq.empty()) {
    if (settings.theta == 0) settings.theta = kDefaultTheta;
    require(settings.theta > 0 && std::isfinite(settings.theta),
            "theta must be positive and finite, but got ", settings.theta);
  } else {
    require(settings.theta == 0, "give inv_freq or theta, not both; theta is ", settings.theta);
    require(settings.scaling.is(ROPEKIT_SCALING_DEFAULT),
            "inv_freq holds the final frequencies, so it can't be given with a scaling");
    for (const double value : settings.inv_freq) {
      require(std::isfinite(value), "inv_freq must hold finite values, but holds ", value);
    }
  }
  complete_attention_factor(settings);
  settings.scaling = complete_scaling(std::move(settings.scaling), settings.theta, rotary_dim);
  return settings;
}

std::vector<double> frequencies_of(const Settings& settings, int64_t seq_len) {
  if (!settings.inv_freq.empty()) return settings.inv_freq;
  if (settings.axial_widths.empty()) {
    return scaled_frequencies(settings.scaling, settings.theta, settings.rotary_dim(), seq_len);
  }
  std::vector<double> result;
  for (const int64_t width : settings.axial_widths) {
    const auto run = scaled_frequencies({}, settings.theta, width, 0);
    result.insert(result.end(), run.begin(), run.end());
  }
  return result;
}

double amplitude_of(const Settings& settings, int64_t seq_len) {
  return settings.attention_factor != 0 ? settings.attention_factor
                                        : amplitude(settings.scaling, seq_len);
}

std::vector<int32_t> axes_of(const Settings& settings) {
  std::vector<int32_t> axes = settings.axes;
  int32_t axis = 0;
  for (const int64_t width : settings.axial_widths) {
    axes.insert(axes.end(), static_cast<size_t>(width / 2), axis++);
  }
  return axes;
}

}  // namespace ropekit::frequencies
