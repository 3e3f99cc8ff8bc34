// Heads with a norm before the turn, a cache after it, or channels that lie apart. Row is a
// DenseRow where every tensor allows it, and else an AnyRow.
#pragma once

#include "cpu/vector/long_sum.hpp"
#include "cpu/vector/tile.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// weight + weight_offset, for one head.
template <class Row>
struct Weights {
  using Real = typename Row::Real;
  Row row;
  Real offset;

  ROPEKIT_INLINE Weights(const core::Norm& norm, uint32_t head)
      : row(Row::at(norm.weight, norm.dtype, head * norm.head, norm.channel)),
        offset(static_cast<Real>(norm.weight_offset)) {}

  [[nodiscard]] ROPEKIT_INLINE Vector<Real> read(size_t channel, uint32_t count) const {
    return row.read(channel, count) + offset;
  }
};

// Calls body(begin, end) for the heads under each root of the norm.
template <class Body>
ROPEKIT_INLINE void for_roots(const core::Operand& operand, const core::Norm& norm,
                              const Body& body) {
  const uint32_t step = norm.across_heads ? operand.heads : 1;
  for (uint32_t head = 0; head < operand.heads; head += step) body(head, head + step);
}

// One operand of a tile's only token, which lies at `token`. `later` is fetched meanwhile.
template <class Row>
class Staged {
 public:
  using Real = typename Row::Real;

  Staged(const core::Job& job, uint32_t index, Tile<Real>& tile, core::Token token,
         core::Token later)
      : job_(job),
        operand_(job.problem.operands[index]),
        norm_(job.stages.norms[index]),
        cache_(job.stages.caches[index]),
        tile_(tile),
        token_(token),
        in_ahead_(operand_.in.token.at(later) - operand_.in.token.at(token)),
        out_ahead_(operand_.out.token.at(later) - operand_.out.token.at(token)) {}

  [[gnu::noinline]] void run() const {
    const bool rotates = tile_.first().fate == core::Fate::rotate;
    const bool normalises = rotates && norm_.weight != nullptr;
    const uint32_t root_heads = norm_.across_heads ? operand_.heads : 1;
    const auto scale_from = [&](uint32_t head) ROPEKIT_INLINE_LAMBDA {
      return normalises && head < operand_.heads ? inverse_rms(head, head + root_heads) : 1;
    };
    // Each root is begun one early, so that the turn hides the wait for its square root.
    Real next_scale = scale_from(0);
    for_roots(operand_, norm_, [&](uint32_t begin, uint32_t end) ROPEKIT_INLINE_LAMBDA {
      const Real scale = std::exchange(next_scale, scale_from(end));
      for (uint32_t head = begin; head < end; ++head) {
        if (!normalises) copy_unchanged(operand_, job_.problem.dtype, token_, head, !rotates);
        if (rotates) visit(head, scale);
      }
    });
  }

 private:
  using Values = Vector<Real>;

  struct Source {
    Row data;
    Weights<Row> weights;
    Real scale;

    [[nodiscard]] ROPEKIT_INLINE Values read(size_t channel, uint32_t count) const {
      const Values values = data.read(channel, count);
      return weights.row.data == nullptr ? values : values * scale * weights.read(channel, count);
    }
    ROPEKIT_INLINE void prefetch(size_t channel, uint32_t count) const {
      data.prefetch(channel, count);
    }
  };

  struct Sink {
    Row out;
    Row cache;
    Real cache_scale;
    int32_t product_dtype;

    ROPEKIT_INLINE void write(size_t channel, uint32_t count, Values values) const {
      if (out.data != nullptr) out.write(channel, count, values);
      if (cache.data == nullptr) return;
      values = settled(product_dtype, values);
      cache.write(channel, count, cache_scale == 1 ? values : values / cache_scale);
    }
    ROPEKIT_INLINE void prefetch(size_t channel, uint32_t count) const {
      if (out.data != nullptr) out.prefetch(channel, count);
    }
  };

  [[nodiscard, gnu::noinline]] Real inverse_rms(uint32_t begin, uint32_t end) const {
    LongSum<Real> squares;
    for (uint32_t head = begin; head < end; ++head) {
      const auto row = row_of<Row>(operand_.in, job_.problem.dtype, token_, head);
      for_vectors<Real>(0, operand_.head_size,
                        [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
                          const Values values = row.read(channel, count);
                          squares.add(values * values);
                        });
    }
    return core::inverse_rms(norm_, squares.total());
  }

  ROPEKIT_INLINE void visit(uint32_t head, Real scale) const {
    const int32_t dtype = job_.problem.dtype;
    Form form = Form::of(job_.problem);
    if (!std::is_same_v<Row, AnyRow<Real>>) form.product_dtype = ROPEKIT_NO_DTYPE;
    const Source source{
        row_of<Row>(operand_.in, dtype, token_, head, in_ahead_), {norm_, head}, scale};
    Sink sink{{}, {}, static_cast<Real>(cache_.scale), form.product_dtype};
    if (operand_.out.data != nullptr) {
      sink.out = row_of<Row>(operand_.out, dtype, token_, head, out_ahead_);
    }
    if (cache_.rows.data != nullptr) {
      const core::Token slot = core::page_and_row(job_.stages.page_size, tile_.first().slot);
      sink.cache = row_of<Row>(cache_.rows, cache_.dtype, slot, head);
    }
    if (operand_.window_width > 0) {
      tile_.for_spans(operand_.window_start, [&](const Span<Real>& span) ROPEKIT_INLINE_LAMBDA {
        turn(form, span, source, sink);
      });
    }

    if (norm_.weight == nullptr) sink.out.data = nullptr;  // those channels are copied bit for bit
    if (sink.out.data == nullptr && sink.cache.data == nullptr) return;
    for_other_channels<Real>(operand_, [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
      source.prefetch(channel, kLanes<Real>);
      sink.write(channel, count, source.read(channel, count));
    });
  }

  const core::Job& job_;
  const core::Operand& operand_;
  const core::Norm& norm_;
  const core::Cache& cache_;
  Tile<Real>& tile_;
  const core::Token token_;
  const int64_t in_ahead_;
  const int64_t out_ahead_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
