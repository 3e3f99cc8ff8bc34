// Dense heads with no norm and no cache: all that varies is decided once for a run of them.
#pragma once

#include "cpu/vector/tile.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Rows that lie evenly apart: the heads of one token, or a tile's tokens in one head.
template <class T>
struct Run {
  uint32_t rows;
  DenseRow<T> in;
  DenseRow<T> out;
  int64_t in_step;  // in elements
  int64_t out_step;
  uint32_t rotation_step;
  bool streams = false;  // `out` may be written as StreamedRows

  template <class Body>
  ROPEKIT_INLINE void for_rows(const Body& body) const {
    for (int64_t row = 0; row < rows; ++row) {
      body(DenseRow<T>{in.data + row * in_step, in.ahead},
           DenseRow<T>{out.data + row * out_step, out.ahead});
    }
  }
};

// The arguments are copies, since a store to the data might otherwise be a store to them. Partial
// vectors get a pass of their own, which leaves the main loop its registers.
template <class T, class Real>
[[gnu::noinline]] void rotate_run(PairFormat format, Span<Real> span, Run<T> run) {
  const auto pass = [&](PairFormat known, size_t begin, size_t end, uint32_t count)
                        ROPEKIT_INLINE_LAMBDA {
                          if (begin == end) return;
                          Span<Real> of_row = span;
                          run.for_rows([&](DenseRow<T> in, DenseRow<T> out) ROPEKIT_INLINE_LAMBDA {
                            for (size_t pair = begin; pair != end; pair += kLanes<Real>) {
                              rotate_vector(known, of_row, pair, count, in, out);
                            }
                            of_row.by.advance(run.rotation_step);
                          });
                        };
  const uint32_t rest = span.pairs % kLanes<Real>;
  const size_t whole = span.pairs - rest;
  const bool eager = sizeof(T) == 2 && format.product_dtype != ROPEKIT_NO_DTYPE;
  format.product_dtype = !eager                                ? ROPEKIT_NO_DTYPE
                         : std::is_same_v<T, device::BFloat16> ? ROPEKIT_BFLOAT16
                                                               : ROPEKIT_FLOAT16;
  if (eager || format.reads_interleaved != format.writes_interleaved) {
    pass(format, 0, whole, kLanes<Real>);
  } else if (format.reads_interleaved) {
    pass({true, true, ROPEKIT_NO_DTYPE}, 0, whole, kLanes<Real>);
  } else {
    pass({false, false, ROPEKIT_NO_DTYPE}, 0, whole, kLanes<Real>);
  }
  if (rest > 0) pass(format, whole, whole + kLanes<Real>, rest);
}

template <class T>
[[gnu::noinline]] void stream_run(PairFormat format, Span<T> span, Run<T> run) {
  run.for_rows([&](DenseRow<T> in, DenseRow<T> out) ROPEKIT_INLINE_LAMBDA {
    for (size_t pair = 0; pair != span.pairs; pair += kLanes<T>) {
      rotate_vector(format, span, pair, kLanes<T>, in, StreamedRow<T>{out.data});
    }
    span.by.advance(run.rotation_step);
  });
  finish_streaming();
}

// Copies the channels [begin, end) as bits, so that a NaN keeps its payload.
template <class T>
[[gnu::noinline]] void copy_run(uint32_t begin, uint32_t end, Run<T> run) {
  run.for_rows([&](DenseRow<T> in, DenseRow<T> out) ROPEKIT_INLINE_LAMBDA {
    for_vectors<T>(begin, end, [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
      in.prefetch(channel, kLanes<T>);
      out.prefetch(channel, kLanes<T>);
      store_bytes(out.data + channel, count * sizeof(T),
                  load_bytes<Words>(in.data + channel, count * sizeof(T)));
    });
  });
}

template <class T>
void plain_run(const core::Problem& problem, const core::Operand& operand,
               Tile<device::Real<T>>& tile, const Run<T>& run) {
  uint32_t resume = operand.window_start;
  if (tile.first().action == core::TokenAction::rotate) {
    tile.for_spans(0, operand.window_start, [&](const auto& span) {
      if constexpr (std::is_floating_point_v<T>) {
        if (run.streams) return stream_run(PairFormat::of(problem), span, run);
      }
      rotate_run(PairFormat::of(problem), span, run);
    });
    resume += operand.window_width;
  }
  if (operand.in_place) return;
  if (operand.window_start > 0) copy_run(0, operand.window_start, run);
  if (resume < operand.head_size) copy_run(resume, operand.head_size, run);
}

}  // namespace ropekit::cpu::ROPEKIT_ISA
