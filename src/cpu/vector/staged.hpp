// The whole pipeline on the CPU. A few heads at a time are widened into scratch memory, which stays
// in the L1 cache, and each stage is a pass of its own over them.
#pragma once

#include "cpu/vector/norm.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// A token as a place in memory, and the place that is fetched while it is worked on.
struct Place {
  core::Token token;
  core::Token later;

  [[nodiscard]] ROPEKIT_INLINE int64_t ahead_in(const core::View& view) const {
    return view.offset_of(later) - view.offset_of(token);
  }
};

template <class Real>
class Staged {
 public:
  Staged(const core::Problem& problem, Tile<Real>& tile, Real* scratch, uint32_t capacity)
      : problem_(problem), tile_(tile), scratch_(scratch), capacity_(capacity) {}

  // One operand of the tile's only token. `places` has one for each output; the first is also the
  // input's. `norm` is null for an operand without one.
  [[gnu::noinline]] void run(const core::Operand& operand, OperandNorm<Real>* norm,
                             const Place* places) {
    operand_ = &operand;
    places_ = places;
    const uint32_t pitch = core::ceil_div(operand.head_size, kLanes<Real>) * kLanes<Real>;
    values_ = {{scratch_}, int64_t{sizeof(Real)} * pitch};
    spare_ = values_.from(Plan::array_size(capacity_));
    const uint32_t most =
        problem_.uses(core::kTablesPerHead) ? 1 : core::min(capacity_ / pitch, kMaxChunkHeads);
    const bool is_padding = tile_.first().action != core::TokenAction::rotate;

    if (norm == nullptr || is_padding) {
      return for_chunks(operand.heads, most, [&](Range heads) {
        load(heads);
        if (!is_padding) rotate(heads);
        store(heads, is_padding ? Range{} : window());
      });
    }
    const bool norm_follows =
        problem_.uses(core::kNormAfter) && operand.norm.over != core::NormOver::unrotated;
    const auto input_of = [&](Range heads) {
      load(heads);
      if (norm_follows) rotate(heads);
      if (norm_follows && problem_.uses(core::kRoundBetween)) round(heads);
      return values_;
    };
    norm->run(most, input_of, [&](Range heads, const DenseRows<Real>& values) {
      norm->apply(heads.size(), values);
      if (!norm_follows) rotate(heads);
      store(heads, visited());
    });
  }

 private:
  [[nodiscard]] Range window() const {
    return {operand_->window_start, operand_->window_start + operand_->window_width};
  }
  [[nodiscard]] Range visited() const {
    return operand_->visits_whole_head ? Range{0, operand_->head_size} : window();
  }

  [[nodiscard]] static AnyRows<Real> rows_of(const core::View& view, const Place& place,
                                             Range heads, Range channels) {
    auto first = row_of<AnyRow<Real>>(view, place.token, heads.begin);
    first.data += channels.begin * view.channel;
    return {first, view.head, place.ahead_in(view)};
  }

  [[gnu::noinline]] void load(Range heads) const {
    const Range channels = visited();
    widen_rows(heads.size(), channels.size(),
               rows_of(operand_->in, places_[core::kResult], heads, channels),
               values_.from(channels.begin));
  }

  [[gnu::noinline]] void rotate(Range heads) const {
    if (operand_->window_width == 0) return;
    const PairFormat format = PairFormat::of(problem_);
    const bool moves_channels = format.reads_interleaved != format.writes_interleaved;
    const Run<Real> run{heads.size(), values_, moves_channels ? spare_ : values_};
    tile_.for_spans(heads.begin, operand_->window_start,
                    [&](const Span<Real>& span) { rotate_run(format, span, run); });
    if (moves_channels)
      copy_run(window().begin, window().end, Run<Real>{run.rows, spare_, values_});
  }

  // To the data's type.
  [[gnu::noinline]] void round(Range heads) const {
    const DenseRows<Real> values = values_.from(visited().begin);
    map_rows(
        heads.size(), visited().size(), values, values,
        [dtype = problem_.dtype](Vector<Real> x, auto...) { return round_to_dtype(dtype, x); });
  }

  // The stages have changed only the channels in `changed`.
  [[gnu::noinline]] void store(Range heads, Range changed) const {
    if (problem_.uses(core::kEager) && problem_.uses(core::kConvertsResult | core::kConvertsCache))
      round(heads);
    if (problem_.uses(core::kConvertsResult)) changed = visited();
    if (changed.size() < visited().size()) {
      for (uint32_t head = heads.begin; head < heads.end; ++head)
        copy_unchanged(*operand_, places_[core::kResult].token, head, changed.size() == 0);
    }
    write(core::kResult, heads, changed);
    if (tile_.first().slot >= 0) write(core::kCache, heads, visited());
  }

  [[gnu::noinline]] void write(core::OutputIndex index, Range heads, Range channels) const {
    const core::Output& output = operand_->outputs[index];
    if (output.rows.data == nullptr) return;
    DenseRows<Real> values = values_.from(channels.begin);
    if (output.scale != 1 || output.scales.data != nullptr) {
      Real scales[kMaxChunkHeads];
      for (uint32_t row = 0; row < heads.size(); ++row)
        scales[row] = output.scale_of<Real>(heads.begin + row);
      map_rows(heads.size(), channels.size(), values, spare_,
               [&](Vector<Real> x, int64_t row, auto...) {
                 return device::Scale<Real>(scales[row]).divide(x);
               });
      values = spare_;
    }
    narrow_rows(heads.size(), channels.size(), values,
                rows_of(output.rows, places_[index], heads, channels));
  }

  const core::Problem& problem_;
  Tile<Real>& tile_;
  Real* const scratch_;
  const uint32_t capacity_;
  // Those of the current run.
  const core::Operand* operand_ = nullptr;
  const Place* places_ = nullptr;
  DenseRows<Real> values_{};
  DenseRows<Real> spare_{};
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
