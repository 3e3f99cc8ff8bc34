// What the engine needs to know of a table-free RoPE. src/frequencies produces it.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ropekit/ropekit.h"

namespace ropekit::core {

// Frequencies and axes travel as kernel parameters, which bounds their number.
inline constexpr int kMaxPairs = ROPEKIT_MAX_PAIRS;
inline constexpr int kMaxAxes = 8;

struct Frequencies {
  std::array<double, kMaxPairs> inv_freq{};  // radians per position
  std::array<uint64_t, kMaxPairs> turns{};   // the same, as a wrapping 64-bit fraction of a turn
  double amplitude = 1;
};

// Takes at most kMaxPairs finite frequencies.
Frequencies make_frequencies(std::span<const double> inv_freq, double amplitude);

struct Geometry {
  int64_t head_dim = 0;
  ropekit_window window{};       // as complete_window returns it
  bool needs_positions = false;  // an axial RoPE: the index of a token is no place on a grid
  int axis_count = 0;            // the highest axis plus one; 0 for a RoPE that was given no axes
  std::array<uint8_t, kMaxPairs> axis_of_pair{};
};

// Fills in the window's defaults, and refuses one that does not fit a head of `head_dim` channels.
// In the result, rotary_dim is the width itself, so 0 means that nothing is rotated.
ropekit_window complete_window(ropekit_window window, int64_t head_dim, const char* head_name);
// For a window that is complete already.
void check_window_fits(const ropekit_window& window, int64_t head_dim, const char* head_name);

}  // namespace ropekit::core
