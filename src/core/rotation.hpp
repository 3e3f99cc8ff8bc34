// What the engine needs to know of a table-free RoPE. src/frequencies produces it.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ropekit/ropekit.h"

namespace ropekit::core {

// Frequencies and axes travel as kernel parameters, which bounds their number.
inline constexpr int kMaxPairs = 256;
inline constexpr int kMaxAxes = 8;

struct Spectrum {
  std::array<double, kMaxPairs> radians{};  // per position
  std::array<uint64_t, kMaxPairs> turns{};  // the same, as a wrapping 64-bit fraction of a turn
  double amplitude = 1;
};

// Takes at most kMaxPairs finite frequencies.
Spectrum make_spectrum(std::span<const double> radians, double amplitude);

struct Geometry {
  int64_t head_dim = 0;
  ropekit_window window{};       // as complete_window returns it
  bool needs_positions = false;  // an axial RoPE: the index of a token is no place on a grid
  int axis_count = 0;            // the highest axis plus one; 0 for a RoPE that was given no axes
  std::array<uint8_t, kMaxPairs> axis_of_pair{};
};

// Fills in the window's defaults, and refuses one that does not fit a head of `head_dim` channels.
ropekit_window complete_window(ropekit_window window, int64_t head_dim, const char* head_name);

}  // namespace ropekit::core
