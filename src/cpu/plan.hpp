// Which loop each operand of a forward call takes. The choice never depends on the token count.
#pragma once

#include "core/problem.hpp"

namespace ropekit::cpu {

// The first two need dense rows of the data's type, and fill a cache by copying the result.
enum class Loop {
  plain,   // no norm
  fused,   // an RMS norm, applied as the rotation loads
  staged,  // anything else, as one pass over scratch memory for each stage
  none,
};

struct Plan {
  // Pairs in the widest instruction set's vector.
  static constexpr uint32_t kMaxLanes = 16;
  // The rotations that are kept at a time. A wider window is cut, and a part may be of any size.
  static constexpr uint32_t kBufferedPairs = 1024;
  // The scratch arrays: two for values, and the gains and the biases of q and of k.
  static constexpr size_t kScratchArrays = 6;
  // Each holds at least a head. Up to this size they lie on the stack.
  static constexpr uint32_t kStackChannels = 1024;

  explicit Plan(const core::Problem& problem);

  // The spare vector staggers the arrays in the cache's sets.
  ROPEKIT_INLINE static constexpr size_t array_size(uint32_t channels) {
    return size_t{channels} + kMaxLanes;
  }

  Loop loops[core::kOperandCount];
  uint32_t scratch_channels = kStackChannels;  // a multiple of kMaxLanes
};

}  // namespace ropekit::cpu
