// A few consecutive tokens with their coefficients, and stage two: the one loop that turns a head.
#pragma once

#include "cpu/vector/coefficients.hpp"

#define ROPEKIT_INLINE_LAMBDA __attribute__((always_inline))

namespace ropekit::cpu::ROPEKIT_ISA {

template <class T>
class Tile {
 public:
  using Real = core::RealFor<T>;
  using Values = Vector<Real>;

  // Where the next token lies nearer than the next head, several tokens are taken per head, so that
  // memory is still read in long runs.
  Tile(const core::Job& job, bool head_major)
      : job_(job),
        window_(job.problem.window),
        stride_(core::ceil_div(window_.pairs, kLanes<Real>) * kLanes<Real>),
        capacity_(head_major && fits() ? core::least(kCapacity / stride_, kMostTokens) : 1) {}

  // Takes as many tokens of [begin, end) as fit, and returns how many.
  uint32_t take(uint32_t begin, uint32_t end) {
    const uint32_t count = core::least(capacity_, end - begin);
    for (uint32_t i = 0; i < count; ++i) {
      places_[i] = core::locate(job_.problem, &job_.stages, begin + i, [](const core::Fault&) {});
      if (fits() && places_[i].fate == core::Fate::rotate) {
        buffer_.fill(job_, places_[i], {0, window_.pairs}, i * stride_);
      }
    }
    return count;
  }

  [[nodiscard]] const core::Place& place(uint32_t token) const { return places_[token]; }

  // Turns the window that begins at channel `start`. Both `in` and `out` see each of its channels
  // once, as in.read(channel, count) and out.write(channel, count, values).
  template <class In, class Out>
  ROPEKIT_INLINE void turn(uint32_t token, uint32_t start, const In& in, const Out& out) {
    const core::Window window = window_;
    for (uint32_t first = 0; first < window.pairs; first += kCapacity) {
      const PairRange range{first, core::least(first + kCapacity, window.pairs)};
      if (core::rarely(!fits())) buffer_.fill(job_, places_[token], range, 0);
      const uint32_t origin = token * stride_ - first;
      for_blocks(window, range, [&](uint32_t block, PairRange pairs) ROPEKIT_INLINE_LAMBDA {
        const uint32_t block_start = start + block * window.block_pairs.divisor;
        for_vectors<Real>(pairs.begin, pairs.end,
                          [&](uint32_t pair, uint32_t count) ROPEKIT_INLINE_LAMBDA {
                            turn_vector(window, {start + 2 * pair, block_start + pair, count},
                                        buffer_.get(origin + pair, count), in, out);
                          });
      });
    }
  }

 private:
  static constexpr uint32_t kCapacity = CoefficientBuffer<Real>::kCapacity;
  static constexpr uint32_t kMostTokens = 32;

  // A wider window is turned in parts, and finds its coefficients again for each head.
  [[nodiscard]] ROPEKIT_INLINE bool fits() const { return window_.pairs <= kCapacity; }

  // Where `count` pairs begin, in each of the two orders.
  struct Channels {
    uint32_t adjacent;
    uint32_t split;
    uint32_t count;
  };

  template <class In, class Out>
  ROPEKIT_INLINE static void turn_vector(const core::Window& window, Channels at,
                                         const core::Coefficients<Values>& by, const In& in,
                                         const Out& out) {
    const uint32_t partner = at.split + window.block_pairs.divisor;
    const uint32_t in_first = core::least(2 * at.count, kLanes<Real>);
    const uint32_t in_second = 2 * at.count - in_first;
    Values p;
    Values q{};
    if (window.reads_adjacent) {
      p = in.read(at.adjacent, in_first);
      if (in_second > 0) q = in.read(at.adjacent + in_first, in_second);
      unzip(p, q, kEachLane<Values>);
    } else {
      p = in.read(at.split, at.count);
      q = in.read(partner, at.count);
    }

    if (sizeof(T) == 2 && window.eager) {
      core::rotate(p, q, by,
                   [](Values product) ROPEKIT_INLINE_LAMBDA { return settled<T>(product); });
    } else {
      core::rotate(p, q, by, [](Values product) ROPEKIT_INLINE_LAMBDA { return product; });
    }

    if (window.writes_adjacent) {
      zip(p, q, kEachLane<Values>);
      out.write(at.adjacent, in_first, p);
      if (in_second > 0) out.write(at.adjacent + in_first, in_second, q);
    } else {
      out.write(at.split, at.count, p);
      out.write(partner, at.count, q);
    }
  }

  const core::Job& job_;
  const core::Window window_;
  const uint32_t stride_;  // between tokens, in the buffer
  const uint32_t capacity_;
  core::Place places_[kMostTokens];
  CoefficientBuffer<Real> buffer_;
};

// Calls body(channel, count) for each vector of a head that lies outside the window.
template <class Real, class Body>
ROPEKIT_INLINE void for_other_channels(const core::Operand& operand, const Body& body) {
  for_vectors<Real>(0, operand.window_start, body);
  for_vectors<Real>(operand.window_start + operand.window_width, operand.head_size, body);
}

// Copies the channels of a head that `whole` or the window leaves unchanged.
template <class T>
ROPEKIT_INLINE void copy_unchanged(const core::Operand& operand, core::Token token, uint32_t head,
                                   bool whole) {
  if (operand.in_place || operand.out.data == nullptr) return;
  const T* in = operand.in.row<T>(token, head);
  T* out = operand.out.row<T>(token, head);
  const uint32_t resume = operand.window_start + (whole ? 0 : operand.window_width);
  copy_channels(in, operand.in.channel, out, operand.out.channel, 0, operand.window_start);
  copy_channels(in, operand.in.channel, out, operand.out.channel, resume, operand.head_size);
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
