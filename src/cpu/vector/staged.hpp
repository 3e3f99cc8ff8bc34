// The pipeline on the CPU, for heads with a norm, several outputs, or channels that lie apart. Row
// is a DenseRow where every tensor allows it, and else an AnyRow.
#pragma once

#include "cpu/vector/norm.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// One operand of a tile's only token, which lies at `token`. `later` is fetched meanwhile.
template <class Row, class Path>
class Staged {
 public:
  using Real = typename Row::Real;

  Staged(const core::Problem& problem, const core::Operand& operand, Tile<Real>& tile,
         core::Token token, core::Token later)
      : problem_(problem), operand_(operand), tile_(tile), token_(token), later_(later) {}

  [[gnu::noinline]] void run() const {
    if (tile_.first().action != core::TokenAction::rotate) return copy();
    const bool has_norm = operand_.norm.over != core::NormOver::nothing;
    const auto stats_from = [&](uint32_t begin, uint32_t heads) ROPEKIT_INLINE_LAMBDA {
      return has_norm && begin < operand_.heads ? stats({begin, begin + heads}) : Stats{};
    };
    // Each group's sum is taken one early, so that the rotation hides the wait for its square root.
    Stats next{};
    for_groups(operand_, [&](HeadRange group) ROPEKIT_INLINE_LAMBDA {
      if (group.begin == 0) next = stats_from(0, group.end);
      const Stats current = std::exchange(next, stats_from(group.end, group.end - group.begin));
      for (uint32_t head = group.begin; head < group.end; ++head) transform(head, current);
    });
  }

 private:
  using Values = Vector<Real>;
  using Stats = core::NormStats<Real>;

  // One head's norm.
  struct Normalizer {
    const core::Problem& problem;
    NormParameters<Row, Path> parameters;
    Stats stats;

    [[nodiscard]] ROPEKIT_INLINE Values operator()(bool applies, size_t channel, uint32_t count,
                                                   Values input) const {
      if (!applies) return input;
      Values values[] = {input};
      const Values gains[] = {parameters.gain(channel, count)};
      core::apply_norm<Path>(
          problem, values, stats, gains,
          [&](auto& biases) ROPEKIT_INLINE_LAMBDA { biases[0] = parameters.bias(channel, count); },
          [&](Values value) ROPEKIT_INLINE_LAMBDA { return round_to_dtype(problem.dtype, value); });
      return values[0];
    }
  };

  struct Source {
    Row data;
    const Normalizer& norm;
    bool normalizes;

    [[nodiscard]] ROPEKIT_INLINE Values read(size_t channel, uint32_t count) const {
      return norm(normalizes, channel, count, data.read(channel, count));
    }
    ROPEKIT_INLINE void prefetch(size_t channel, uint32_t count) const {
      data.prefetch(channel, count);
    }
  };

  struct Outputs {
    Row rows[core::kOutputCount];  // null data: absent
    Real scales[core::kOutputCount];
    int32_t eager_dtype;

    ROPEKIT_INLINE void write(size_t channel, uint32_t count, Values values) const {
      values = round_to_dtype(eager_dtype, values);
      const auto write_to = [&](core::OutputIndex index, bool may_scale) ROPEKIT_INLINE_LAMBDA {
        if (rows[index].data == nullptr) return;
        rows[index].write(channel, count,
                          may_scale && scales[index] != 1
                              ? device::Scale<Real>(scales[index]).divide(values)
                              : values);
      };
      write_to(core::kResult, Path::allows(core::kConvertsResult));
      write_to(core::kCache, true);
    }
    ROPEKIT_INLINE void prefetch(size_t channel, uint32_t count) const {
      if (rows[core::kResult].data != nullptr) rows[core::kResult].prefetch(channel, count);
    }
  };

  [[nodiscard]] ROPEKIT_INLINE bool uses(core::Features any) const {
    return Path::uses(problem_, any);
  }
  [[nodiscard]] ROPEKIT_INLINE bool normalizes_window() const {
    return operand_.norm.over == core::NormOver::head ||
           operand_.norm.over == core::NormOver::heads;
  }

  [[nodiscard]] ROPEKIT_INLINE Row row(const core::View& view, uint32_t head) const {
    return row_of<Row>(view, token_, head, view.offset_of(later_) - view.offset_of(token_));
  }

  [[nodiscard]] ROPEKIT_INLINE Outputs outputs_of(uint32_t head) const {
    const auto& [result, cache] = operand_.outputs;
    Outputs outputs{{},
                    {result.template scale_of<Real>(head), cache.template scale_of<Real>(head)},
                    PairFormat::of<Path>(problem_).product_dtype};
    if (result.rows.data != nullptr) outputs.rows[core::kResult] = row(result.rows, head);
    if (const int32_t slot = tile_.first().slot; cache.rows.data != nullptr && slot >= 0) {
      outputs.rows[core::kCache] =
          row_of<Row>(cache.rows, core::lookup(problem_).in_cache(slot), head);
    }
    return outputs;
  }

  template <class In, class Out>
  ROPEKIT_INLINE void rotate_window(uint32_t head, const In& in, const Out& out) const {
    if (operand_.window_width == 0) return;
    const PairFormat format = PairFormat::of<Path>(problem_);
    tile_.for_spans(head, operand_.window_start, [&](const Span<Real>& span) ROPEKIT_INLINE_LAMBDA {
      rotate_span(format, span, in, out);
    });
  }

  // For a norm that follows the rotation.
  [[nodiscard]] ROPEKIT_INLINE Values as_norm_input(Values rotated) const {
    return uses(core::kRoundBetween) ? round_to_dtype(problem_.dtype, rotated) : rotated;
  }

  [[nodiscard, gnu::noinline]] Stats stats(HeadRange group) const {
    return stats_of<Real, Path>(
        problem_, operand_.norm, [&](const auto& add) ROPEKIT_INLINE_LAMBDA {
          for (uint32_t head = group.begin; head < group.end; ++head) {
            const auto in = row_of<Row>(operand_.in, token_, head);
            const auto add_input = [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
              add(in.read(channel, count), count);
            };
            if (normalizes_window() && !uses(core::kNormAfter)) {
              for_vectors<Real>(0, operand_.head_size, add_input);
            } else if constexpr (Path::allows(core::kNormAfter)) {
              for_other_channels<Real>(operand_, add_input);
              if (!normalizes_window()) continue;
              rotate_window(head, in, Writer{[&](size_t, uint32_t count, Values values) {
                              add(as_norm_input(values), count);
                            }});
            }
          }
        });
  }

  ROPEKIT_INLINE void transform(uint32_t head, Stats stats) const {
    const Normalizer norm{problem_, {operand_, head}, stats};
    const Row in = row(operand_.in, head);
    Outputs outputs = outputs_of(head);
    if (uses(core::kNormAfter) && normalizes_window()) {
      rotate_window(head, in, Writer{[&](size_t channel, uint32_t count, Values values) {
                      outputs.write(channel, count,
                                    norm(true, channel, count, as_norm_input(values)));
                    }});
    } else {
      rotate_window(head, Source{in, norm, normalizes_window()}, outputs);
    }

    if (operand_.visited_unrotated() == 0) return;
    const Source source{in, norm, operand_.norm.over != core::NormOver::nothing};
    if (!source.normalizes && !uses(core::kConvertsResult)) {
      copy_unchanged(operand_, token_, head, false);
      outputs.rows[core::kResult].data = nullptr;
      if (outputs.rows[core::kCache].data == nullptr) return;
    }
    for_other_channels<Real>(operand_, [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
      source.prefetch(channel, kLanes<Real>);
      outputs.write(channel, count, source.read(channel, count));
    });
  }

  // A padding token.
  void copy() const {
    for (uint32_t head = 0; head < operand_.heads; ++head) {
      if (!uses(core::kConvertsResult)) {
        copy_unchanged(operand_, token_, head, true);
        continue;
      }
      const Row in = row(operand_.in, head);
      const Outputs outputs = outputs_of(head);
      for_vectors<Real>(0, operand_.head_size, [&](size_t channel, uint32_t count) {
        outputs.write(channel, count, in.read(channel, count));
      });
    }
  }

  const core::Problem& problem_;
  const core::Operand& operand_;
  Tile<Real>& tile_;
  const core::Token token_;
  const core::Token later_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
