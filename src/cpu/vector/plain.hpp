// The loops over runs of dense rows: all that varies is decided once for a run.
#pragma once

#include "cpu/vector/columns.hpp"
#include "cpu/vector/tile.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Calls body(span, in, out) for each row. It works on copies, since a store to the data might
// otherwise be a store to the span or the run.
template <class T, class In, class Body>
ROPEKIT_INLINE void for_rows(const Span<device::Real<T>>& first, const Run<T, In>& run,
                             const Body& body) {
  Span<device::Real<T>> span = first;
  In in = run.in;
  DenseRows<T> out = run.out;
  const uint32_t rotation_step = run.rotation_step;
  for (uint32_t rows = run.rows; rows > 0; --rows) {
    body(span, in.next(), out.next());
    span.by.advance(rotation_step);
  }
}

// For a span of at least a vector.
template <class T, class In, class Real>
ROPEKIT_INLINE void rotate_rows(PairFormat format, const Span<Real>& first, const Run<T, In>& run) {
  for_rows(first, run, [&](const Span<Real>& span, auto in, auto out) ROPEKIT_INLINE_LAMBDA {
    map_whole_vectors<Real>(
        span.pairs,
        [&](size_t pair, uint32_t count) ROPEKIT_INLINE_LAMBDA {
          prefetch_pairs(span, pair, in);
          prefetch_pairs(span, pair, out);
          return read_and_rotate(format, span, pair, count, in, span.by.get(pair, count));
        },
        [&](size_t pair, uint32_t count, Pairs<Real> pairs)
            ROPEKIT_INLINE_LAMBDA { write_pairs(format, span, pair, count, pairs, out); });
  });
}

// The same for the two usual formats, in fewer instructions and more code.
template <bool kInterleaved, class T, class In, class Real>
[[gnu::noinline]] void rotate_usual_rows(const Span<Real>& first, const Run<T, In>& run) {
  constexpr PairFormat kFormat{kInterleaved, kInterleaved, ROPEKIT_NO_DTYPE};
  if constexpr (std::is_same_v<In, NormalizedRows<T>>) {
    if (run.in.gains.step == 0 && run.rows >= kMinHeadsForColumns)
      return Columns<kInterleaved, T, In>(first, run).rotate();
  } else if constexpr (std::is_same_v<Real, float>) {
    if (run.rotation_step == 0 && prefers_columns<T>(kInterleaved, first.pairs, run.rows))
      return Columns<kInterleaved, T, In>(first, run).rotate();
  }
  if (first.pairs % kLanes<Real> != 0) return rotate_rows(kFormat, first, run);
  for_rows(first, run, [&](const Span<Real>& span, auto in, auto out) ROPEKIT_INLINE_LAMBDA {
    for (size_t pair = 0; pair != span.pairs; pair += kLanes<Real>)
      rotate_vector(kFormat, span, pair, kLanes<Real>, in, out);
  });
}

template <class T, class In, class Real>
ROPEKIT_INLINE void rotate_usual_run(bool interleaved, const Span<Real>& span,
                                     const Run<T, In>& run) {
  interleaved ? rotate_usual_rows<true>(span, run) : rotate_usual_rows<false>(span, run);
}

template <class T, class Real>
[[gnu::noinline]] void rotate_any_run(PairFormat format, const Span<Real>& span,
                                      const Run<T>& run) {
  const bool is_whole = span.pairs >= kLanes<Real>;
  if constexpr (sizeof(T) == 2) {
    // These rows have the data's type, so the code for the other rounding can go.
    if (format.product_dtype != core::kDtypeOf<T>) {
      format.product_dtype = ROPEKIT_NO_DTYPE;
    } else if (is_whole && !format.reads_interleaved && !format.writes_interleaved) {
      return rotate_rows({false, false, core::kDtypeOf<T>}, span, run);  // as most models do it
    }
  }
  if (is_whole) return rotate_rows(format, span, run);
  for_rows(span, run, [&](const Span<Real>& of_row, auto in, auto out) ROPEKIT_INLINE_LAMBDA {
    rotate_vector(format, of_row, 0, of_row.pairs, in, out);
  });
}

template <class T>
[[gnu::noinline]] void stream_run(PairFormat format, const Span<T>& first, const Run<T>& run) {
  for_rows(first, run, [&](const Span<T>& span, auto in, auto out) ROPEKIT_INLINE_LAMBDA {
    for (size_t pair = 0; pair != span.pairs; pair += kLanes<T>) {
      rotate_vector(format, span, pair, kLanes<T>, in, StreamedRow<T>{out.data});
    }
  });
  finish_streaming();
}

template <class T, class Real>
ROPEKIT_INLINE void rotate_run(PairFormat format, const Span<Real>& span, const Run<T>& run) {
  if constexpr (std::is_floating_point_v<T>) {
    if (run.streams) return stream_run(format, span, run);
  }
  const bool is_usual = format.product_dtype == ROPEKIT_NO_DTYPE &&
                        format.reads_interleaved == format.writes_interleaved &&
                        span.pairs >= kLanes<Real>;
  is_usual ? rotate_usual_run(format.reads_interleaved, span, run)
           : rotate_any_run(format, span, run);
}

// Copies the channels [begin, end) as bits, so that a NaN keeps its payload.
template <class T>
[[gnu::noinline]] void copy_run(uint32_t begin, uint32_t end, const Run<T>& run) {
  DenseRows<T> ins = run.in.from(begin);
  DenseRows<T> outs = run.out.from(begin);
  // Rows with no gaps between them are copied as one.
  const int64_t row_bytes = int64_t{sizeof(T)} * (end - begin);
  const bool is_joined = ins.step == row_bytes && outs.step == row_bytes;
  const size_t size = size_t{end - begin} * (is_joined ? run.rows : 1);
  for (uint32_t rows = is_joined ? 1 : run.rows; rows > 0; --rows) {
    const DenseRow<T> in = ins.next();
    const DenseRow<T> out = outs.next();
    map_vectors<T>(
        size,
        [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
          in.prefetch(channel, kLanes<T>);
          return load_bytes<Words>(in.data + channel, count * sizeof(T));
        },
        [&](size_t channel, uint32_t count, Words bits) ROPEKIT_INLINE_LAMBDA {
          out.prefetch(channel, kLanes<T>);
          store_bytes(out.data + channel, count * sizeof(T), bits);
        });
  }
}

template <class T>
void plain_run(const core::Problem& problem, const core::Operand& operand,
               Tile<device::Real<T>>& tile, const Run<T>& run) {
  uint32_t resume = operand.window_start;
  if (tile.first().action == core::TokenAction::rotate) {
    tile.for_spans(0, operand.window_start,
                   [&](const auto& span) { rotate_run(PairFormat::of(problem), span, run); });
    resume += operand.window_width;
  }
  if (operand.in_place) return;
  if (operand.window_start > 0) copy_run(0, operand.window_start, run);
  if (resume < operand.head_size) copy_run(resume, operand.head_size, run);
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
