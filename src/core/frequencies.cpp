#include "core/frequencies.hpp"

#include <cmath>

#include "core/error.hpp"

namespace ropekit::core {
namespace {

// The fractional part of `turns`, in units of 2^-64.
uint64_t wrapped(double turns) {
  const double fraction = std::remainder(turns, 1.0);
  const auto magnitude = static_cast<uint64_t>(std::nearbyint(std::abs(fraction) * 0x1p64));
  return fraction < 0 ? -magnitude : magnitude;
}

// A position of 2^31 magnifies the rounding of a plain division into the float32 result, so
// radians / 2pi is carried in two doubles.
uint64_t fraction_of_a_turn(double radians) {
  constexpr double kHigh = 0x1.45f306dc9c883p-3;
  constexpr double kLow = -0x1.6b01ec5417056p-57;
  const double high = radians * kHigh;
  const double low = std::fma(radians, kHigh, -high) + radians * kLow;
  return wrapped(high) + wrapped(low);
}

}  // namespace

Frequencies make_frequencies(std::span<const double> inv_freq, double amplitude) {
  Frequencies frequencies{.amplitude = amplitude};
  for (size_t pair = 0; pair < inv_freq.size(); ++pair) {
    frequencies.inv_freq.at(pair) = inv_freq[pair];
    frequencies.turns.at(pair) = fraction_of_a_turn(inv_freq[pair]);
  }
  return frequencies;
}

ropekit_window complete_window(ropekit_window window, int64_t head_dim, const char* head_name) {
  require(window.pairing >= ROPEKIT_HALF && window.pairing <= ROPEKIT_INTERLEAVED_TO_HALF,
          "pairing must be a ropekit_pairing, but got ", window.pairing);
  if (window.blocks == 0) window.blocks = 1;
  const bool whole_head = window.rotary_dim == 0;
  const bool rotates = window.rotary_dim != ROPEKIT_NO_ROTATION;
  const int64_t width = window.rotary_dim = whole_head ? head_dim : rotates ? window.rotary_dim : 0;

  require(!rotates || (width > 0 && width % 2 == 0),
          "rotary_dim must be positive and even, but got ", width,
          whole_head ? " (the head size)" : "");
  require(window.blocks > 0 && (width / 2) % window.blocks == 0,
          "blocks must be positive and cut rotary_dim ", width, " into equal even parts, but got ",
          window.blocks);
  check_window_fits(window, head_dim, head_name);
  return window;
}

void check_window_fits(const ropekit_window& window, int64_t head_dim, const char* head_name) {
  const int64_t offset = window.rotary_offset;
  const int64_t start = offset < 0 ? head_dim + offset : offset;
  require(start >= 0 && start <= head_dim && window.rotary_dim <= head_dim - start, "rotary_dim ",
          window.rotary_dim, " at rotary_offset ", offset, " must lie inside the head, but ",
          head_name, " is ", head_dim);
}

}  // namespace ropekit::core
