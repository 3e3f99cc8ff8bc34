// Rotates pairs along a head, for every type and layout. columns.hpp goes across heads instead.
#pragma once

#include "cpu/vector/rotations.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Consecutive pairs of one block: where they lie in a head, and their rotations.
template <class Real>
struct Span {
  uint32_t pairs;
  size_t interleaved;  // the first channel, where partners are neighbours
  size_t half[2];      // the first channels of x and of y, where they are half a block apart
  RotationCursor<Real> by;
};

// The choices that the loop makes for each vector. Given as constants, they cost nothing.
struct PairFormat {
  bool reads_interleaved;
  bool writes_interleaved;
  int32_t product_dtype;  // eager rounding passes each product through this type; else none
  bool transposed = false;

  ROPEKIT_INLINE static PairFormat of(const core::Problem& problem) {
    const bool rounds = problem.uses(core::kEager) &&
                        (problem.dtype == ROPEKIT_BFLOAT16 || problem.dtype == ROPEKIT_FLOAT16);
    return {problem.uses(core::kReadsInterleaved), problem.uses(core::kWritesInterleaved),
            rounds ? problem.dtype : ROPEKIT_NO_DTYPE};
  }
};

// These take `count` pairs, at most a vector's worth, from the span's `pair` on.
template <class Real, class In>
ROPEKIT_INLINE Pairs<Real> read_and_rotate(PairFormat format, const Span<Real>& span, size_t pair,
                                           uint32_t count, const In& in,
                                           const device::Rotation<Vector<Real>>& rotation) {
  const size_t interleaved = span.interleaved + 2 * pair;
  const size_t of_x = span.half[0] + pair;
  const size_t of_y = span.half[1] + pair;
  Pairs<Real> pairs = format.reads_interleaved
                          ? read_interleaved<Real>(in, interleaved, count)
                          : Pairs<Real>{in.read(of_x, count), in.read(of_y, count)};
  keep_in_register(pairs.x);
  keep_in_register(pairs.y);
  return device::rotate(pairs, format.transposed ? rotation.transposed() : rotation,
                        [&](Vector<Real> product) ROPEKIT_INLINE_LAMBDA {
                          return round_to_dtype(format.product_dtype, product);
                        });
}

template <class Real, class Out>
ROPEKIT_INLINE void write_pairs(PairFormat format, const Span<Real>& span, size_t pair,
                                uint32_t count, const Pairs<Real>& pairs, const Out& out) {
  const size_t interleaved = span.interleaved + 2 * pair;
  if (format.writes_interleaved) {
    write_interleaved<Real>(out, interleaved, count, pairs);
  } else {
    write_half<Real>(out, span.half[0] + pair, span.half[1] + pair, count, pairs);
  }
}

// In the order of memory, whatever the pairing.
template <class Real, class Row>
ROPEKIT_INLINE void prefetch_pairs(const Span<Real>& span, size_t pair, const Row& row) {
  row.prefetch(span.interleaved + 2 * pair, 2 * kLanes<Real>);
}

template <class Real, class In, class Out>
ROPEKIT_INLINE void rotate_vector(PairFormat format, const Span<Real>& span, size_t pair,
                                  uint32_t count, const In& in, const Out& out) {
  prefetch_pairs(span, pair, in);
  prefetch_pairs(span, pair, out);
  write_pairs(format, span, pair, count,
              read_and_rotate(format, span, pair, count, in, span.by.get(pair, count)), out);
}

// Both `in` and `out` see each of the span's channels once.
template <class Real, class In, class Out>
ROPEKIT_INLINE void rotate_span(PairFormat format, const Span<Real>& span, const In& in,
                                const Out& out) {
  for_vectors<Real>(0, span.pairs, [&](size_t pair, uint32_t count) ROPEKIT_INLINE_LAMBDA {
    rotate_vector(format, span, pair, count, in, out);
  });
}

// An `in` and an `out` made of functions.
template <class Read>
struct Reader {
  Read read;
  ROPEKIT_INLINE void prefetch(size_t /*channel*/, uint32_t /*count*/) const {}
};
template <class Read>
Reader(Read) -> Reader<Read>;

template <class Write>
struct Writer {
  Write write;
  ROPEKIT_INLINE void prefetch(size_t /*channel*/, uint32_t /*count*/) const {}
};
template <class Write>
Writer(Write) -> Writer<Write>;

}  // namespace ropekit::cpu::ROPEKIT_ISA
