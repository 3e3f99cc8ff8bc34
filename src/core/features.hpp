// The options of a call, as bits. Validation sets them, and code asks for them through a FastPath.
#pragma once

#include "core/portable.hpp"

namespace ropekit::core {

using Features = uint64_t;

inline namespace features {

constexpr Features bit(int index) { return Features{1} << index; }

// The window
inline constexpr Features kReadsInterleaved = bit(0);  // else partners lie half a block apart
inline constexpr Features kWritesInterleaved = bit(1);
inline constexpr Features kBlocks = bit(2);  // more than one
inline constexpr Features kEager = bit(3);   // each product is rounded to the data's type

// The angles. Without kTables they come from frequencies.
inline constexpr Features kTables = bit(4);
inline constexpr Features kAdjointTables = bit(5);  // Problem::amplitude does this for frequencies
inline constexpr Features kAngleTables = bit(6);    // radians, in place of cos and sin
inline constexpr Features kTablesPerHead = bit(7);
inline constexpr Features kSecondTable = bit(8);  // block b reads table b, at position axis b
inline constexpr Features kWideResults = bit(9);  // of over 16 bits, which need the precise sine

// The positions
inline constexpr Features kPositions = bit(10);  // from a tensor
inline constexpr Features kFractional = bit(11);
inline constexpr Features kAxes = bit(12);  // with different positions
inline constexpr Features kOffsets = bit(13);
inline constexpr Features kMaxLength = bit(14);
inline constexpr Features kCuSeqlens = bit(15);
inline constexpr Features kTokensEndEarly = bit(16);  // ROPEKIT_TOKENS_END_AT_CU_SEQLENS
inline constexpr Features kGrid = bit(17);            // a token's index is cut into row and column

// The norm
inline constexpr Features kNorm = bit(18);
inline constexpr Features kLayerNorm = bit(19);
inline constexpr Features kNormAfter = bit(20);
inline constexpr Features kWeightPerHead = bit(21);
inline constexpr Features kPartialNorm = bit(22);  // of k alone, or of the unrotated channels
inline constexpr Features kNoWeight = bit(23);
inline constexpr Features kBias = bit(24);
inline constexpr Features kRoundBeforeWeight = bit(25);
inline constexpr Features kRoundBetween = bit(26);  // between the norm and the rotation
// Code that has only some of a norm's options names those that it has, and leaves a call with any
// other to code that has them all.
inline constexpr Features kNormOptions = kLayerNorm | kNormAfter | kWeightPerHead | kPartialNorm |
                                         kNoWeight | kBias | kRoundBeforeWeight | kRoundBetween;

// The outputs
inline constexpr Features kStore = bit(27);
inline constexpr Features kShift = bit(28);           // the operand is a cache, addressed by slot
inline constexpr Features kSlots = kStore | kShift;   // either has them
inline constexpr Features kConvertsResult = bit(29);  // to another type, or by a scale
inline constexpr Features kConvertsCache = bit(30);
inline constexpr Features kScaleTensors = bit(31);

// Set by a GPU's plan
inline constexpr Features kFloat32Parameters = bit(32);  // weights or biases, beside 16-bit data
inline constexpr Features kOuterTokens = bit(33);        // a decode step has both token dimensions
inline constexpr Features kSegments = bit(34);           // a head is not just one window
inline constexpr Features kRowSums = bit(35);            // a norm's sums go through shared memory
inline constexpr Features kMultiPassNorm = bit(36);      // a norm group is larger than a block
inline constexpr Features kUnsharedRotations = bit(37);  // threads cannot share their rotations
inline constexpr Features kGenericLayout = bit(38);      // of unusual types or strides
inline constexpr Features kOneHead = bit(39);            // for each thread of a decode step

inline constexpr Features kAllFeatures = bit(40) - 1;

}  // namespace features

// What a kernel is compiled for: calls that have all of kRequired, and nothing outside kAllowed.
//
// A test for a rare option costs registers, and delays the loads behind it. So one source is
// compiled for a few such sets, and in each the tests that are settled fold away with their code.
template <Features kAllowed, Features kRequired = 0>
struct FastPath {
  static_assert((kRequired & ~kAllowed) == 0);

  static constexpr bool matches(Features features) {
    return (features & ~kAllowed) == 0 && (features & kRequired) == kRequired;
  }

  // These take one feature, or several of which any will do.
  ROPEKIT_INLINE static constexpr bool needs(Features any) { return (kRequired & any) != 0; }
  ROPEKIT_INLINE static constexpr bool allows(Features any) { return (kAllowed & any) != 0; }
  template <class Problem>
  ROPEKIT_INLINE static bool uses(const Problem& problem, Features any) {
    // One load serves all tests. Otherwise a GPU would load a byte for each, and wait for it.
    return needs(any) || (opaque(problem.features) & (kAllowed & any)) != 0;
  }
};

using AnyPath = FastPath<kAllFeatures>;

}  // namespace ropekit::core
