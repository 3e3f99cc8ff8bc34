// The forward pass over a range of tokens: the order in which memory is visited and prefetched.
#pragma once

#include "cpu/vector/staged.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

template <class T>
class Forward {
 public:
  using Real = device::Real<T>;

  // `scratch` holds the plan's arrays.
  Forward(const core::Job& job, const Plan& plan, Real* scratch)
      : problem_(job.problem),
        plan_(plan),
        tile_(job, takes_several_tokens()),
        staged_(problem_, tile_, scratch, plan.scratch_channels),
        norms_{norm_of(core::kQ, scratch), norm_of(core::kK, scratch)} {}

  void run(uint32_t begin, uint32_t end) {
    const uint32_t lead = plan_prefetches();
    while (begin < end) {
      const uint32_t tokens = tile_.take(begin, end);
      const uint32_t later = begin + (tokens > 1 ? tokens : lead);
      begin += tokens;
      if (tile_.first().action == core::TokenAction::skip) continue;
      find_places(later < end ? problem_.tokens.at(later) : tile_.first().token);
      for (uint32_t index = 0; index < core::kOperandCount; ++index) {
        if (plan_.loops[index] != Loop::none) visit(index, tokens);
      }
    }
  }

 private:
  // What memory delivers while one line is on its way, with a margin.
  static constexpr uint64_t kBytesAhead = 4096;
  static constexpr uint64_t kBytesAheadInToken = 1024;
  static constexpr double kMinStreamedBytes = 64 << 20;

  // How the plain loop visits an operand, decided once for all tokens.
  struct Walk {
    uint32_t heads_ahead = 0;  // 0: prefetch in a later token
    bool streams = false;
  };

  [[nodiscard]] OperandNorm<Real> norm_of(uint32_t index, Real* scratch) const {
    const size_t size = Plan::array_size(plan_.scratch_channels);
    Real* gains = scratch + (2 + 2 * size_t{index}) * size;
    return {problem_, problem_.operands[index], gains, gains + size, plan_.scratch_channels};
  }

  // Returns how many tokens ahead to prefetch.
  uint32_t plan_prefetches() {
    uint64_t token_bytes = 1;
    for (const uint32_t index : {core::kQ, core::kK}) {
      const core::Operand& operand = problem_.operands[index];
      const uint64_t head_bytes = operand.window_width * sizeof(T);
      token_bytes += operand.heads * head_bytes;
      // A long token prefetches within itself if it is visited in order, since the next one is too
      // far ahead. After a gap, as in packed QKV, that would miss the next token's first heads.
      const bool has_no_gaps = operand.in.inner == operand.heads * operand.in.head;
      const bool in_order = !prefers_columns<T>(problem_.uses(core::kReadsInterleaved),
                                                problem_.window.block_pairs.divisor, operand.heads);
      const auto lead = static_cast<uint32_t>(core::ceil_div(kBytesAheadInToken, head_bytes + 1));
      walks_[index] = {in_order && has_no_gaps && operand.heads >= 8 * lead ? lead : 0,
                       streams(operand)};
    }
    return static_cast<uint32_t>(core::ceil_div(kBytesAhead, token_bytes));
  }

  static const core::View& result_of(const core::Operand& operand) {
    return operand.outputs[core::kResult].rows;
  }

  [[nodiscard]] bool takes_several_tokens() const {
    const auto is_plain = [](Loop loop) { return loop == Loop::plain || loop == Loop::none; };
    return !problem_.uses(core::kSlots) && core::is_head_major(problem_) &&
           is_plain(plan_.loops[core::kQ]) && is_plain(plan_.loops[core::kK]);
  }

  // A result that no cache can hold is written around the caches, if it is all whole lines.
  [[nodiscard]] bool streams(const core::Operand& operand) const {
    const double bytes =
        double{sizeof(T)} * problem_.tokens.count * operand.heads * operand.head_size;
    if (bytes < kMinStreamedBytes) return false;
    const core::View& out = result_of(operand);
    const uint64_t offsets = static_cast<uint64_t>(out.outer | out.inner | out.head) |
                             problem_.window.block_pairs.divisor * sizeof(T);
    return !operand.in_place && operand.window_width == operand.head_size &&
           operand.outputs[core::kCache].rows.data == nullptr &&
           (offsets | reinterpret_cast<uintptr_t>(out.data)) % kLineBytes == 0;
  }

  void find_places(core::Token later) {
    const core::TokenInfo& info = tile_.first();
    places_[core::kResult] = {info.token, later};
    if (info.slot < 0) return;
    const auto lookup = core::lookup(problem_);
    const int64_t later_slot = problem_.slots.given.index(later);
    const bool is_cached = static_cast<uint64_t>(later_slot) < problem_.slots.count;
    places_[problem_.uses(core::kShift) ? core::kResult : core::kCache] = {
        lookup.in_cache(info.slot),
        lookup.in_cache(is_cached ? static_cast<int32_t>(later_slot) : info.slot)};
  }

  void visit(uint32_t index, uint32_t tokens) {
    const core::Operand& operand = problem_.operands[index];
    const Loop loop = plan_.loops[index];
    if (loop == Loop::staged) {
      const bool has_norm = operand.norm.over != core::NormOver::nothing;
      return staged_.run(operand, has_norm ? &norms_[index] : nullptr, places_);
    }
    if (tokens > 1) return along_tokens(operand, tokens);

    const bool has_result = result_of(operand).data != nullptr;
    if (loop == Loop::fused && tile_.first().action == core::TokenAction::rotate) {
      if constexpr (std::is_same_v<Real, float>) normalize_and_rotate(operand, norms_[index]);
    } else if (has_result) {
      along_heads(operand, walks_[index]);
    }
    const core::View& cache = operand.outputs[core::kCache].rows;
    if (cache.data != nullptr && tile_.first().slot >= 0) {
      copy_run(0, operand.head_size,
               Run<T>{operand.heads, heads_of(has_result ? result_of(operand) : operand.in),
                      heads_of(cache, 0, core::kCache)});
    }
  }

  [[nodiscard]] ROPEKIT_INLINE DenseRows<T> heads_of(
      const core::View& view, uint32_t first = 0, core::OutputIndex index = core::kResult) const {
    const Place& place = places_[index];
    return {row_of<DenseRow<T>>(view, place.token, first, place.ahead_in(view)), view.head};
  }

  void along_heads(const core::Operand& operand, const Walk& walk) {
    const auto rows_in = [&](const core::View& view) {
      DenseRows<T> rows = heads_of(view);
      if (walk.heads_ahead > 0) rows.first.ahead = walk.heads_ahead * view.head;
      return rows;
    };
    const DenseRows<T> in = rows_in(operand.in);
    const DenseRows<T> out = operand.in_place ? in : rows_in(result_of(operand));
    plain_run(problem_, operand, tile_, Run<T>{operand.heads, in, out, 0, walk.streams});
  }

  // Each head prefetches the next, and the last the first of the next tile.
  void along_tokens(const core::Operand& operand, uint32_t tokens) {
    const Place& place = places_[core::kResult];
    for (uint32_t head = 0; head < operand.heads; ++head) {
      const auto rows_in = [&](const core::View& view) {
        const int64_t ahead =
            head + 1 < operand.heads ? view.head : place.ahead_in(view) - head * view.head;
        return DenseRows<T>{row_of<DenseRow<T>>(view, place.token, head, ahead), view.inner};
      };
      plain_run(problem_, operand, tile_,
                Run<T>{tokens, rows_in(operand.in), rows_in(result_of(operand)), tile_.stride()});
    }
  }

  // The later token's v and its rows in both caches, as a line for each of q's heads in `heads`.
  // With nothing to fetch, the lines stay on `idle`.
  [[nodiscard]] std::array<DenseRows<T>, 3> lines_of_store(const core::Operand& operand,
                                                           Range heads,
                                                           const DenseRow<T>& idle) const {
    const core::Operand& k = problem_.operands[core::kK];
    const core::Operand& v = problem_.operands[core::kV];
    const bool fetches = &operand == &problem_.operands[core::kQ] && tile_.first().slot >= 0;
    const auto lines = [&](const core::Operand& of, const core::View& view,
                           core::OutputIndex place) {
      const auto bytes = static_cast<uint32_t>(of.head_size * sizeof(T));
      if (!fetches || view.data == nullptr || view.head != bytes)
        return DenseRows<T>{{idle.data}, 0};
      const auto step = core::min<int64_t>(of.heads * view.head / operand.heads, kLineBytes);
      return DenseRows<T>{row_of<DenseRow<T>>(view, places_[place].later, 0, heads.begin * step),
                          step};
    };
    return {lines(k, k.outputs[core::kCache].rows, core::kCache), lines(v, v.in, core::kResult),
            lines(v, v.outputs[core::kCache].rows, core::kCache)};
  }

  [[gnu::noinline]] void normalize_and_rotate(const core::Operand& operand,
                                              OperandNorm<Real>& norm) {
    const auto input_of = [&](Range heads) { return heads_of(operand.in, heads.begin); };
    norm.run(kMaxChunkHeads, input_of, [&](Range heads, const DenseRows<T>& in) {
      const Run<T, NormalizedRows<T>> run{
          heads.size(), norm.as_they_load(in, lines_of_store(operand, heads, in.first)),
          heads_of(result_of(operand), heads.begin)};
      tile_.for_spans(0, operand.window_start, [&](const Span<Real>& span) {
        rotate_usual_run(problem_.uses(core::kReadsInterleaved), span, run);
      });
      const uint32_t resume = operand.window_start + operand.window_width;
      if (operand.window_start > 0) normalize_run(0, operand.window_start, run);
      if (resume < operand.head_size) normalize_run(resume, operand.head_size, run);
    });
  }

  const core::Problem& problem_;
  const Plan& plan_;
  Tile<Real> tile_;
  Staged<Real> staged_;
  OperandNorm<Real> norms_[2];  // of q and k
  Walk walks_[core::kOperandCount];
  Place places_[core::kOutputCount]{};  // of the tile's first token
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
