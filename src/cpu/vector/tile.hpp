// A few consecutive tokens, with their rotations.
#pragma once

#include <new>

#include "cpu/vector/rotate.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// The tokens of a tile share their action and their outer index, so they lie evenly apart in
// memory.
template <class Real>
class Tile {
 public:
  // Where the next token lies nearer than the next head, several tokens are taken per head, so that
  // memory is still read in long runs.
  Tile(const core::Job& job, bool head_major)
      : job_(job),
        stride_(RotationBuffer<Real>::padded(job.problem.window.pairs)),
        capacity_(head_major && fits() && stride_ > 0 ? kCapacity / stride_ : 1),
        buffer_(job) {}

  // Takes as many tokens of [begin, end) as it can, and returns how many.
  [[gnu::noinline]] uint32_t take(uint32_t begin, uint32_t end) {
    const uint32_t most = core::min(capacity_, end - begin);
    // In place, since a copy would wait for the stores of its fields.
    new (&first_) core::TokenInfo(locate(job_.problem.tokens.at(begin)));
    const bool fills = fits() && first_.action == core::TokenAction::rotate;
    const Range pairs{0, job_.problem.window.pairs};
    if (fills) buffer_.fill(job_, first_, 0, pairs, 0);
    for (uint32_t i = 1; i < most; ++i) {
      const core::TokenInfo info = locate(job_.problem.tokens.at(begin + i));
      if (info.action != first_.action || info.token.outer != first_.token.outer) return i;
      if (fills) buffer_.fill(job_, info, 0, pairs, i * stride_);
    }
    return most;
  }

  [[nodiscard]] const core::TokenInfo& first() const { return first_; }
  // From one token's rotations to the next's.
  [[nodiscard]] uint32_t stride() const { return stride_; }

  // Calls body(span) for each part of a window of the first token, which begins at channel `start`.
  template <class Body>
  ROPEKIT_INLINE void for_spans(uint32_t head, uint32_t start, const Body& body) {
    const core::Window& window = job_.problem.window;
    const uint32_t half_block = window.block_pairs.divisor;
    if (window.pairs == 0) return;
    if (half_block == window.pairs && fits())
      return body(Span<Real>{half_block, start, {start, start + half_block}, buffer_.cursor(0)});
    for (uint32_t first = 0; first < window.pairs; first += kCapacity) {
      const Range range{first, core::min(first + kCapacity, window.pairs)};
      if (core::unlikely(!fits())) buffer_.fill(job_, first_, head, range, 0);
      for_blocks(window, range, [&](uint32_t block, Range pairs) ROPEKIT_INLINE_LAMBDA {
        const uint32_t of_x = start + block * half_block + pairs.begin;
        body(Span<Real>{pairs.size(),
                        start + 2 * pairs.begin,
                        {of_x, of_x + half_block},
                        buffer_.cursor(pairs.begin - first)});
      });
    }
  }

 private:
  static constexpr uint32_t kCapacity = RotationBuffer<Real>::kCapacity;

  // Most calls have none of these, and their tests would be much of a short token's time.
  [[nodiscard]] ROPEKIT_INLINE core::TokenInfo locate(core::Token token) const {
    constexpr core::Features kRare =
        core::kSlots | core::kCuSeqlens | core::kOffsets | core::kGrid | core::kFractional;
    // The positions have been checked, so the tests of their range are left out too.
    using UsualPath = core::FastPath<core::kPositions>;
    return job_.problem.uses(kRare) ? core::lookup(job_.problem).locate(token)
                                    : core::lookup<UsualPath>(job_.problem).locate(token);
  }

  // Whether one fill serves all heads. A wider window is rotated in parts, with a fill for each.
  [[nodiscard]] ROPEKIT_INLINE bool fits() const {
    return job_.problem.window.pairs <= kCapacity && !job_.problem.uses(core::kTablesPerHead);
  }

  const core::Job& job_;
  const uint32_t stride_;
  const uint32_t capacity_;
  core::TokenInfo first_;
  RotationBuffer<Real> buffer_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
