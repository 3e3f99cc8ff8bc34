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

  [[nodiscard]] ROPEKIT_INLINE device::CosSin<float> cos_sin(int i, int64_t position) const {
    return device::fast_cos_sin_of_phase(phase_at(position, turns_[i]));
  }

 private:
  // device::phase_at, word by word. Its 64-bit product would make a kernel spill registers.
  ROPEKIT_INLINE static uint32_t phase_at(int64_t position, uint64_t turns) {
#if defined(__CUDA_ARCH__)
    const auto low = static_cast<uint32_t>(position);
    const auto high = static_cast<uint32_t>(position >> 32);
    const auto low_turns = static_cast<uint32_t>(turns);
    const auto high_turns = static_cast<uint32_t>(turns >> 32);
    return __umulhi(low, low_turns) + low * high_turns + high * low_turns;
#else
    return device::phase_at(position, turns);
#endif
  }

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
