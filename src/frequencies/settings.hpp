// All that defines a rope.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "frequencies/scaling.hpp"

namespace ropekit::frequencies {

inline constexpr int64_t kMaxHeadDim = 65536;
inline constexpr double kDefaultTheta = 10000;

// In the order of ropekit_pairing.
inline constexpr std::array<std::string_view, 3> kPairingNames{"half", "interleaved",
                                                               "interleaved_to_half"};

// A ropekit_rope_settings that owns its lists. As there, zero or empty means "not given".
struct Settings {
  int64_t head_dim = 0;
  ropekit_window window{};
  double theta = 0;
  Scaling scaling;
  std::vector<double> inv_freq;
  double attention_factor = 0;  // the amplitude that goes with inv_freq; completing turns 1 into 0
  std::vector<int32_t> axes;
  std::vector<int64_t> axial_widths;

  // Completing keeps ROPEKIT_NO_ROTATION in the window, where 0 would mean the whole head.
  [[nodiscard]] bool rotates() const { return window.rotary_dim != ROPEKIT_NO_ROTATION; }
  [[nodiscard]] int64_t rotary_dim() const { return rotates() ? window.rotary_dim : 0; }
};

// Refuses settings that contradict each other or pass a limit. Otherwise fills in their defaults.
Settings complete_settings(Settings settings);

// These take completed settings. A seq_len of 0 stands for short context.
std::vector<double> frequencies_of(const Settings& settings, int64_t seq_len);
double amplitude_of(const Settings& settings, int64_t seq_len);
std::vector<int32_t> axes_of(const Settings& settings);

}  // namespace ropekit::frequencies
