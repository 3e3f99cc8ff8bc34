// The forward pass over a range of tokens: the order in which memory is visited and prefetched.
#pragma once

#include "cpu/vector/plain.hpp"
#include "cpu/vector/staged.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

template <class T>
class Forward {
 public:
  explicit Forward(const core::Job& job) : job_(job), tile_(job, takes_several_tokens()) {
    for (uint32_t index = 0; index < core::kOperandCount; ++index) walks_[index] = walk_of(index);
  }

  void run(uint32_t begin, uint32_t end) {
    const uint32_t lead = tokens_ahead();
    while (begin < end) {
      const uint32_t tokens = tile_.take(begin, end);
      const core::TokenInfo& info = tile_.first();
      const uint32_t later = begin + (tokens > 1 ? tokens : lead);
      begin += tokens;
      if (info.action == core::TokenAction::skip) continue;
      if (job_.problem.uses(core::kShift)) {
        token_ = later_ = core::lookup(job_.problem).in_cache(info.slot);
      } else {
        token_ = info.token;
        later_ = later < end ? job_.problem.tokens.at(later) : token_;
      }
      for (uint32_t index = 0; index < core::kOperandCount; ++index) visit(index, tokens);
    }
  }

 private:
  using Real = device::Real<T>;

  // What memory delivers while one line is on its way, with a margin.
  static constexpr uint64_t kBytesAhead = 4096;
  static constexpr uint64_t kBytesAheadInToken = 1024;
  static constexpr double kMinStreamedBytes = 64 << 20;

  // The stages that have a loop of their own for dense rows of the data's type.
  using UniformPath = core::FastPath<core::kNorm>;
  static constexpr core::Features kOtherStages =
      core::kEager | core::kLayerNorm | core::kNormAfter | core::kNoWeight | core::kBias |
      core::kRoundBeforeWeight | core::kRoundBetween | core::kConvertsResult | core::kScaleTensors;

  enum class Loop { none, plain, uniform, any };

  // How an operand is visited, decided once for all tokens.
  struct Walk {
    Loop loop = Loop::none;
    uint32_t heads_ahead = 0;  // 0: prefetch in a later token
    bool streams = false;
  };

  [[nodiscard]] Walk walk_of(uint32_t index) const {
    const core::Operand& operand = job_.problem.operands[index];
    if (operand.heads == 0) return {};
    if (!is_plain(operand)) return {is_uniform(operand) ? Loop::uniform : Loop::any};
    // A long token prefetches within itself, since the next one is too far ahead.
    const auto lead = static_cast<uint32_t>(
        core::ceil_div<uint64_t>(kBytesAheadInToken, operand.window_width * sizeof(T) + 1));
    return {Loop::plain, operand.heads >= 8 * lead ? lead : 0, streams(operand)};
  }

  [[nodiscard]] uint32_t tokens_ahead() const {
    uint64_t bytes = 1;
    for (const core::Operand& operand : job_.problem.operands) {
      bytes += uint64_t{operand.heads} * operand.window_width * sizeof(T);
    }
    return static_cast<uint32_t>(core::ceil_div(kBytesAhead, bytes));
  }

  template <class View>
  static bool is_dense(const View& view) {
    return view.data == nullptr || (view.dtype == core::kDtypeOf<T> && view.channel == sizeof(T));
  }
  static const core::View& result_of(const core::Operand& operand) {
    return operand.outputs[core::kResult].rows;
  }

  [[nodiscard]] bool is_plain(const core::Operand& operand) const {
    return is_dense(operand.in) && is_dense(result_of(operand)) &&
           operand.norm.over == core::NormOver::nothing &&
           operand.outputs[core::kCache].rows.data == nullptr &&
           !job_.problem.uses(core::kTablesPerHead | core::kConvertsResult);
  }

  [[nodiscard]] bool is_uniform(const core::Operand& operand) const {
    return !job_.problem.uses(kOtherStages) && operand.norm.over != core::NormOver::unrotated &&
           is_dense(operand.in) && is_dense(result_of(operand)) && is_dense(operand.norm.weight) &&
           is_dense(operand.outputs[core::kCache].rows);
  }

  [[nodiscard]] bool takes_several_tokens() const {
    const core::Problem& problem = job_.problem;
    return !problem.uses(core::kSlots) && core::is_head_major(problem) &&
           is_plain(problem.operands[core::kQ]) && is_plain(problem.operands[core::kK]);
  }

  void visit(uint32_t index, uint32_t tokens) {
    const core::Operand& operand = job_.problem.operands[index];
    const Walk& walk = walks_[index];
    switch (walk.loop) {
      case Loop::none: return;
      case Loop::plain:
        return tokens == 1 ? along_heads(operand, walk) : along_tokens(operand, tokens);
      case Loop::uniform:
        return Staged<DenseRow<T>, UniformPath>(job_.problem, operand, tile_, token_, later_).run();
      case Loop::any:
        return Staged<AnyRow<Real>, core::AnyPath>(job_.problem, operand, tile_, token_, later_)
            .run();
    }
  }

  // The row of `head`, which prefetches that of `later_head` in the token `later`.
  [[nodiscard]] DenseRow<T> row(const core::View& view, uint32_t head, core::Token later,
                                uint32_t later_head) const {
    const int64_t ahead = view.offset_of(later, later_head) - view.offset_of(token_, head);
    return row_of<DenseRow<T>>(view, token_, head, ahead);
  }

  static int64_t in_elements(int64_t bytes) { return bytes / int64_t{sizeof(T)}; }

  // A result that no cache can hold is written around the caches, if it is all whole lines.
  [[nodiscard]] bool streams(const core::Operand& operand) const {
    const core::Problem& problem = job_.problem;
    const core::View& out = result_of(operand);
    const uint64_t offsets = static_cast<uint64_t>(out.outer | out.inner | out.head) |
                             problem.window.block_pairs.divisor * sizeof(T);
    const double bytes =
        double{sizeof(T)} * problem.tokens.count * operand.heads * operand.head_size;
    return !operand.in_place && operand.window_width == operand.head_size &&
           bytes >= kMinStreamedBytes &&
           (offsets | reinterpret_cast<uintptr_t>(out.data)) % kLineBytes == 0;
  }

  void along_heads(const core::Operand& operand, const Walk& walk) {
    const core::View& out = result_of(operand);
    const auto row_in = [&](const core::View& view) {
      return row(view, 0, walk.heads_ahead > 0 ? token_ : later_, walk.heads_ahead);
    };
    plain_run(job_.problem, operand, tile_,
              Run<T>{operand.heads, row_in(operand.in), row_in(out), in_elements(operand.in.head),
                     in_elements(out.head), 0, walk.streams});
  }

  void along_tokens(const core::Operand& operand, uint32_t tokens) {
    const core::View& out = result_of(operand);
    for (uint32_t head = 0; head < operand.heads; ++head) {
      const uint32_t next = head + 1 < operand.heads ? head + 1 : 0;
      const core::Token later = next > 0 ? token_ : later_;
      plain_run(job_.problem, operand, tile_,
                Run<T>{tokens, row(operand.in, head, later, next), row(out, head, later, next),
                       in_elements(operand.in.inner), in_elements(out.inner), tile_.stride()});
    }
  }

  const core::Job& job_;
  Tile<Real> tile_;
  Walk walks_[core::kOperandCount];
  core::Token token_{};  // where the tile begins in memory
  core::Token later_{};  // and where prefetching does
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
