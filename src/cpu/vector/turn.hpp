// Stage two on the CPU: the one loop that turns pairs, for every type, layout and instruction set.
#pragma once

#include "cpu/vector/coefficients.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Consecutive pairs of one block: where they lie in a head, and their coefficients.
template <class Real>
struct Span {
  uint32_t pairs;
  size_t adjacent;  // the first channel, where partners are neighbours
  size_t split[2];  // the first channels of p and of q, where they are half a block apart
  CoefficientCursor<Real> by;
};

// The choices that the loop makes for each vector. Given as constants, they cost nothing.
struct Form {
  bool reads_adjacent;
  bool writes_adjacent;
  int32_t product_dtype;  // eager rounding passes each product through this type; else none

  ROPEKIT_INLINE static Form of(const core::Problem& problem) {
    const core::Window& window = problem.window;
    return {window.reads_adjacent, window.writes_adjacent,
            window.eager ? problem.dtype : ROPEKIT_NO_DTYPE};
  }
};

// Turns `count` pairs, at most a vector's worth, from the span's `pair` on.
template <class Real, class In, class Out>
ROPEKIT_INLINE void turn_vector(Form form, const Span<Real>& span, size_t pair, uint32_t count,
                                const In& in, const Out& out) {
  const size_t adjacent = span.adjacent + 2 * pair;
  const size_t of_p = span.split[0] + pair;
  const size_t of_q = span.split[1] + pair;
  in.prefetch(adjacent, 2 * kLanes<Real>);
  out.prefetch(adjacent, 2 * kLanes<Real>);

  Pairs<Real> pairs = form.reads_adjacent ? read_adjacent<Real>(in, adjacent, count)
                                          : Pairs<Real>{in.read(of_p, count), in.read(of_q, count)};
  keep_in_register(pairs.p);
  keep_in_register(pairs.q);
  core::rotate(pairs.p, pairs.q, span.by.get(pair, count),
               [&](Vector<Real> product)
                   ROPEKIT_INLINE_LAMBDA { return settled(form.product_dtype, product); });
  if (form.writes_adjacent) {
    write_adjacent(out, adjacent, count, pairs);
  } else {
    write_split(out, of_p, of_q, count, pairs);
  }
}

// Both `in` and `out` see each of the span's channels once.
template <class Real, class In, class Out>
ROPEKIT_INLINE void turn(Form form, const Span<Real>& span, const In& in, const Out& out) {
  for_vectors<Real>(0, span.pairs, [&](size_t pair, uint32_t count) ROPEKIT_INLINE_LAMBDA {
    turn_vector(form, span, pair, count, in, out);
  });
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
