// A few consecutive tokens, with their coefficients.
#pragma once

#include "cpu/vector/turn.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// The tokens of a tile share their fate and their outer index, so they lie evenly apart in memory.
template <class Real>
class Tile {
 public:
  // Where the next token lies nearer than the next head, several tokens are taken per head, so that
  // memory is still read in long runs.
  Tile(const core::Job& job, bool head_major)
      : job_(job),
        stride_(core::ceil_div(job.problem.window.pairs, kLanes<Real>) * kLanes<Real>),
        capacity_(head_major && fits() ? kCapacity / stride_ : 1) {}

  // Takes as many tokens of [begin, end) as it can, and returns how many.
  [[gnu::noinline]] uint32_t take(uint32_t begin, uint32_t end) {
    const uint32_t most = core::least(capacity_, end - begin);
    for (uint32_t i = 0; i < most; ++i) {
      const core::Place place =
          core::locate(job_.problem, &job_.stages, begin + i, [](const core::Fault&) {});
      if (i == 0) first_ = place;
      if (place.fate != first_.fate || place.token.outer != first_.token.outer) return i;
      if (fits() && place.fate == core::Fate::rotate) {
        buffer_.fill(job_, place, {0, job_.problem.window.pairs}, i * stride_);
      }
    }
    return most;
  }

  [[nodiscard]] const core::Place& first() const { return first_; }
  // From one token's coefficients to the next's.
  [[nodiscard]] uint32_t stride() const { return stride_; }

  // Calls body(span) for each part of the first token's window, which begins at channel `start`.
  template <class Body>
  ROPEKIT_INLINE void for_spans(uint32_t start, const Body& body) {
    const core::Window& window = job_.problem.window;
    const uint32_t half_block = window.block_pairs.divisor;
    for (uint32_t first = 0; first < window.pairs; first += kCapacity) {
      const PairRange range{first, core::least(first + kCapacity, window.pairs)};
      if (core::rarely(!fits())) buffer_.fill(job_, first_, range, 0);
      for_blocks(window, range, [&](uint32_t block, PairRange pairs) ROPEKIT_INLINE_LAMBDA {
        const uint32_t split = start + block * half_block + pairs.begin;
        body(Span<Real>{pairs.end - pairs.begin,
                        start + 2 * pairs.begin,
                        {split, split + half_block},
                        buffer_.cursor(pairs.begin - first)});
      });
    }
  }

 private:
  static constexpr uint32_t kCapacity = CoefficientBuffer<Real>::kCapacity;

  // A wider window is turned in parts, and finds its coefficients again each time.
  [[nodiscard]] ROPEKIT_INLINE bool fits() const { return job_.problem.window.pairs <= kCapacity; }

  const core::Job& job_;
  const uint32_t stride_;
  const uint32_t capacity_;
  core::Place first_;
  CoefficientBuffer<Real> buffer_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
