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
      const core::Place& place = tile_.first();
      const uint32_t later = begin + (tokens > 1 ? tokens : lead);
      begin += tokens;
      if (place.fate == core::Fate::skip) continue;
      if (job_.stages.data_is_paged) {
        token_ = later_ = core::page_and_row(job_.stages.page_size, place.slot);
      } else {
        token_ = place.token;
        later_ = later < end ? job_.problem.tokens.at(later) : token_;
      }
      for (uint32_t index = 0; index < core::kOperandCount; ++index) visit(index, tokens);
    }
  }

 private:
  using Real = core::RealFor<T>;

  // What memory delivers while one line is on its way, with a margin.
  static constexpr uint64_t kBytesAhead = 4096;
  static constexpr uint64_t kBytesAheadInToken = 1024;
  static constexpr double kLeastStreamedBytes = 64 << 20;

  enum class Path { none, plain, uniform, any };

  // How an operand is visited, settled once for all tokens.
  struct Walk {
    Path path = Path::none;
    uint32_t heads_ahead = 0;  // 0: prefetch in a later token
    bool streams = false;
  };

  [[nodiscard]] Walk walk_of(uint32_t index) const {
    const core::Operand& operand = job_.problem.operands[index];
    if (operand.heads == 0) return {};
    if (!is_plain(index)) return {is_uniform(index) ? Path::uniform : Path::any};
    // A long token prefetches within itself, since the next one is too far ahead.
    const auto lead = static_cast<uint32_t>(
        core::ceil_div<uint64_t>(kBytesAheadInToken, operand.window_width * sizeof(T) + 1));
    return {Path::plain, operand.heads >= 8 * lead ? lead : 0, streams(operand)};
  }

  [[nodiscard]] uint32_t tokens_ahead() const {
    uint64_t bytes = 1;
    for (const core::Operand& operand : job_.problem.operands) {
      bytes += uint64_t{operand.heads} * operand.window_width * sizeof(T);
    }
    return static_cast<uint32_t>(core::ceil_div(kBytesAhead, bytes));
  }

  [[nodiscard]] bool is_plain(uint32_t index) const {
    const core::Operand& operand = job_.problem.operands[index];
    return operand.in.channel == 1 && operand.out.channel == 1 &&
           job_.stages.norms[index].weight == nullptr &&
           job_.stages.caches[index].rows.data == nullptr;
  }

  // Whether each of an operand's tensors is dense and of the data's type, and is rounded once.
  [[nodiscard]] bool is_uniform(uint32_t index) const {
    const core::Operand& operand = job_.problem.operands[index];
    const core::Norm& norm = job_.stages.norms[index];
    const core::Cache& cache = job_.stages.caches[index];
    const int32_t own = job_.problem.dtype;
    const auto fits = [&](const void* data, int32_t dtype, int64_t stride) {
      return data == nullptr || (dtype == own && stride == 1);
    };
    return !job_.problem.window.eager && operand.in.channel == 1 &&
           fits(operand.out.data, own, operand.out.channel) &&
           fits(norm.weight, norm.dtype, norm.channel) &&
           fits(cache.rows.data, cache.dtype, cache.rows.channel);
  }

  [[nodiscard]] bool takes_several_tokens() const {
    const core::Problem& problem = job_.problem;
    return !problem.fused && core::is_head_major(problem) && is_plain(core::kQ) &&
           (problem.operands[core::kK].heads == 0 || is_plain(core::kK));
  }

  void visit(uint32_t index, uint32_t tokens) {
    const core::Operand& operand = job_.problem.operands[index];
    const Walk& walk = walks_[index];
    switch (walk.path) {
      case Path::none: return;
      case Path::plain:
        return tokens == 1 ? along_heads(operand, walk) : along_tokens(operand, tokens);
      case Path::uniform: return Staged<DenseRow<T>>(job_, index, tile_, token_, later_).run();
      case Path::any: return Staged<AnyRow<Real>>(job_, index, tile_, token_, later_).run();
    }
  }

  // The row of `head`, which prefetches that of `later_head` in the token `later`.
  [[nodiscard]] DenseRow<T> row(const core::Heads& heads, uint32_t head, core::Token later,
                                uint32_t later_head) const {
    T* data = heads.row<T>(token_, head);
    return {data, heads.row<T>(later, later_head) - data};
  }

  // A result that no cache can hold is written around the caches, if it is all whole lines.
  [[nodiscard]] bool streams(const core::Operand& operand) const {
    const core::Problem& problem = job_.problem;
    const core::Heads& out = operand.out;
    const auto offsets = static_cast<uint64_t>(out.token.outer | out.token.inner | out.head |
                                               problem.window.block_pairs.divisor);
    const double bytes =
        double{sizeof(T)} * problem.tokens.count * operand.heads * operand.head_size;
    return !operand.in_place && operand.window_width == operand.head_size &&
           bytes >= kLeastStreamedBytes &&
           (offsets * sizeof(T) | reinterpret_cast<uintptr_t>(out.data)) % kLineBytes == 0;
  }

  void along_heads(const core::Operand& operand, const Walk& walk) {
    const auto row_in = [&](const core::Heads& heads) {
      return row(heads, 0, walk.heads_ahead > 0 ? token_ : later_, walk.heads_ahead);
    };
    plain_run(job_.problem, operand, tile_,
              Run<T>{operand.heads, row_in(operand.in), row_in(operand.out), operand.in.head,
                     operand.out.head, 0, walk.streams});
  }

  void along_tokens(const core::Operand& operand, uint32_t tokens) {
    for (uint32_t head = 0; head < operand.heads; ++head) {
      const uint32_t next = head + 1 < operand.heads ? head + 1 : 0;
      const core::Token later = next > 0 ? token_ : later_;
      plain_run(
          job_.problem, operand, tile_,
          Run<T>{tokens, row(operand.in, head, later, next), row(operand.out, head, later, next),
                 operand.in.token.inner, operand.out.token.inner, tile_.stride()});
    }
  }

  const core::Job& job_;
  Tile<Real> tile_;
  Walk walks_[core::kOperandCount];
  core::Token token_{};  // where the tile begins in memory
  core::Token later_{};  // and where prefetching does
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
