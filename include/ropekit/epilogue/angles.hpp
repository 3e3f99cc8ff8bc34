// The frequencies of the pairs that one lane of a quad holds, and their angles.
#pragma once

#include "ropekit/epilogue/arguments.hpp"

namespace ropekit::epilogue {

// Registers hold those of 16 pairs, which is a lane's share of a head of 128.
template <int kHeadSize>
class LaneFrequencies {
 public:
  static constexpr int kCount = kHeadSize < 128 ? kHeadSize / 8 : 16;

  // Those of the lane's pairs from `first` on.
  ROPEKIT_INLINE LaneFrequencies(const Window& window, uint32_t lane, int first) {
    const uint64_t* turns = device::detail::as_generic(&window)->turns;
    for_pairs(window, lane, first,
              [&](int i, uint32_t own, int rest) { turns_[i] = (turns + own)[rest]; });
  }

  // The same, where the pairs of all other axes have the frequency 0.
  [[nodiscard]] ROPEKIT_INLINE LaneFrequencies on_axis(uint32_t axis, const Window& window,
                                                       uint32_t lane, int first) const {
    LaneFrequencies kept = *this;
    if (window.axis_count <= 1) return kept;
    const uint8_t* axes = device::detail::as_generic(&window)->axis;
    for_pairs(window, lane, first, [&](int i, uint32_t own, int rest) {
      if ((axes + own)[rest] != axis) kept.turns_[i] = 0;
    });
    return kept;
  }

  // This is device::phase_at, but for the product of the two low words. That is less than a turn,
  // so float32 holds it well enough; and beside a running wgmma, a wide integer product takes about
  // 20 cycles.
  [[nodiscard]] ROPEKIT_INLINE device::CosSin<float> cos_sin(int i, int64_t position) const {
    constexpr auto kRadiansPerUnit = static_cast<float>(6.283185307179586 / 0x1p64);
    const auto low = static_cast<uint32_t>(position);
    const auto high = static_cast<uint32_t>(position >> 32);
    const auto low_turns = static_cast<uint32_t>(turns_[i]);
    const auto high_turns = static_cast<uint32_t>(turns_[i] >> 32);
    const float radians = device::detail::multiply_add(
        static_cast<float>(low) * kRadiansPerUnit, static_cast<float>(low_turns),
        device::detail::radians_of(low * high_turns + high * low_turns));
#if defined(__CUDA_ARCH__)
    return {__cosf(radians), __sinf(radians)};
#else
    return {::cosf(radians), ::sinf(radians)};
#endif
  }

 private:
  // A lane has two of every eight pairs. Pair i is entry own + rest of the window, in two terms so
  // that the second is an instruction's constant offset.
  template <class Body>
  ROPEKIT_INLINE static void for_pairs(const Window& window, uint32_t lane, int first,
                                       const Body& body) {
    const bool half = window.pairing == device::Pairing::half;
    const uint32_t own[2] = {half ? 2 * lane : lane, half ? 2 * lane + 1 : lane + 4};
    ROPEKIT_UNROLL
    for (int i = 0; i < kCount; ++i) body(i, own[i % 2], (first + i) / 2 * 8);
  }

  uint64_t turns_[kCount];
};

}  // namespace ropekit::epilogue
