// From a token to its sequence, its position and its slot: the one lookup of every kernel, on the
// host and on the device. Whatever the index tensors hold, nothing here reads outside them.
#pragma once

#include "core/fault.hpp"
#include "core/problem.hpp"

namespace ropekit::core {

enum class TokenAction : int32_t {
  rotate,
  copy,  // padding, or a fault: the input goes to the result with no norm and no rotation
  skip,  // neither read nor written
};

struct TokenInfo {
  Token token;
  TokenAction action;
  uint32_t sequence;
  uint32_t index;  // in its sequence
  int64_t offset;
  int64_t position;  // on the first axis; not set for fractional ones
  int32_t slot;      // negative: nothing is cached
};

// Offsets are bounded so that a sum that wraps lands far from every table row.
inline constexpr int64_t kMaxOffset = int64_t{1} << 61;

struct IgnoreFault {
  ROPEKIT_INLINE void operator()(const Fault&) const {}
};

// Loading an index and using it are separate steps, so that a GPU can have all of a token's loads
// in flight together. `locate` takes all the steps in turn.
template <class Path, class Problem>
class TokenLookup {
 public:
  struct Pending {
    TokenInfo info;
    RawIndex position;
    RawIndex offset;
  };

  ROPEKIT_INLINE explicit TokenLookup(const Problem& problem)
      : problem_(problem), positions_(problem.positions) {}

  // Calls report(Fault) if the token's position or slot is bad.
  template <class Report = IgnoreFault>
  ROPEKIT_INLINE TokenInfo locate(Token token, const Report& report = {}) const {
    const int64_t slot = uses(kSlots) ? problem_.slots.given.index(token) : 0;
    TokenInfo info = resolve(load(token), [&](const Fault& fault) {
      if (slot >= 0) report(fault);  // the position of a padding token is never an error
    });
    if (uses(kSlots)) info.slot = resolve_slot(token, slot, info.action, report);
    return info;
  }

  [[nodiscard]] ROPEKIT_INLINE Pending load(Token token) const {
    const bool swapped = problem_.tokens.batch_is_inner;
    Pending pending{{.token = token,
                     .action = TokenAction::rotate,
                     .sequence = swapped ? token.inner : token.outer,
                     .index = uses(kShift) ? 0
                              : swapped    ? token.outer
                                           : token.inner,
                     .offset = positions_.offset,
                     .slot = -1}};
    if (unlikely(uses(kCuSeqlens))) {
      find_sequence(pending.info);
      if (pending.info.action != TokenAction::rotate) return pending;
    }
    pending.position = load_position(pending.info, 0);
    if (uses(kOffsets)) {
      pending.offset =
          positions_.offsets.load_index(uses(kPositions) ? token : Token{pending.info.sequence, 0});
    }
    return pending;
  }

  template <class Report = IgnoreFault>
  ROPEKIT_INLINE TokenInfo resolve(const Pending& pending, const Report& report = {}) const {
    TokenInfo info = pending.info;
    if (Path::allows(kCuSeqlens) && unlikely(info.action != TokenAction::rotate)) return info;
    if (uses(kOffsets)) {
      const int64_t offset = positions_.offsets.decode(pending.offset);
      info.offset += offset < -kMaxOffset ? -kMaxOffset : min(offset, int64_t{kMaxOffset});
    }
    info.position = position_from(info, pending.position, 0);
    const auto fail = [&](Fault::Kind kind, int64_t value, int64_t limit) {
      report(Fault{kind, problem_.tokens.number_of(info.token), value, limit});
      info.action = TokenAction::copy;
    };
    if (uses(kTables)) {
      check_rows(info, fail);
    } else if (unlikely(uses(kFractional | kMaxLength))) {
      check_every_axis(info, fail);
    }
    return info;
  }

  // Returns `slot` if the token is to be cached there, and otherwise -1. Updates the action.
  template <class Report = IgnoreFault>
  ROPEKIT_INLINE int32_t resolve_slot(Token token, int64_t slot, TokenAction& action,
                                      const Report& report = {}) const {
    const bool rotates = action == TokenAction::rotate;
    const bool usable = rotates && static_cast<uint64_t>(slot) < problem_.slots.count;
    if (unlikely(!usable) && rotates && slot >= 0) {
      report(
          Fault{Fault::Kind::slot, problem_.tokens.number_of(token), slot, problem_.slots.count});
    }
    if (slot < 0) action = TokenAction::copy;
    if (uses(kShift) && !usable) action = TokenAction::skip;
    return usable ? static_cast<int32_t>(slot) : -1;
  }

  // A slot as the Token of a cache.
  [[nodiscard]] ROPEKIT_INLINE Token in_cache(int32_t slot) const {
    const auto [page, row] =
        device::page_and_row(problem_.slots.page_size, static_cast<uint32_t>(slot));
    return {page, row};
  }

  // ---- Positions on any axis ----

  [[nodiscard]] ROPEKIT_INLINE RawIndex load_position(const TokenInfo& info, uint32_t axis) const {
    return uses(kPositions) ? positions_.given.load_index(info.token, axis)
                            : RawIndex{info.index, 0};
  }

  [[nodiscard]] ROPEKIT_INLINE int64_t position_from(const TokenInfo& info, RawIndex raw,
                                                     uint32_t axis) const {
    if (unlikely(uses(kGrid))) {
      raw.low = axis == 0 ? positions_.grid_width.quotient(raw.low)
                          : positions_.grid_width.remainder(raw.low);
    }
    return static_cast<int64_t>(static_cast<uint64_t>(positions_.given.decode(raw)) +
                                static_cast<uint64_t>(info.offset));
  }

  [[nodiscard]] ROPEKIT_INLINE int64_t position(const TokenInfo& info, uint32_t axis) const {
    return axis == 0 ? info.position : position_from(info, load_position(info, axis), axis);
  }

  [[nodiscard]] ROPEKIT_INLINE double real_position(const TokenInfo& info, uint32_t axis) const {
    if (!uses(kFractional)) return static_cast<double>(position(info, axis));
    return with_type<float, double>(positions_.given.dtype, [&]<class T>(T) {
      return *reinterpret_cast<const T*>(positions_.given.at(info.token, axis)) +
             static_cast<double>(info.offset);
    });
  }

  // ---- cu_seqlens ----

  // Whether ROPEKIT_TOKENS_END_AT_CU_SEQLENS leaves the token out.
  [[nodiscard]] ROPEKIT_INLINE bool is_absent(Token token) const {
    return unlikely(uses(kTokensEndEarly)) &&
           static_cast<int32_t>(token.inner) >= low_word_of_boundary(positions_.sequence_count);
  }

  template <class Report>
  ROPEKIT_INLINE void check_boundary(uint32_t index, const Report& report) const {
    const int64_t value = boundary(index);
    const bool ordered = index == 0 ? value == 0 : value >= boundary(index - 1);
    if (!ordered || value > problem_.tokens.count) {
      report(Fault{Fault::Kind::boundary, index, value, problem_.tokens.count});
    }
  }

  [[nodiscard]] ROPEKIT_INLINE int64_t boundary(uint32_t index) const {
    return positions_.cu_seqlens.index({index, 0});
  }

 private:
  [[nodiscard]] ROPEKIT_INLINE bool uses(Features any) const { return Path::uses(problem_, any); }

  template <class Fail>
  ROPEKIT_INLINE static void check_row(int64_t row, int64_t rows, const Fail& fail) {
    if (static_cast<uint64_t>(row) >= static_cast<uint64_t>(rows))
      fail(Fault::Kind::position, row, rows);
  }

  template <class Fail>
  ROPEKIT_INLINE void check_rows(const TokenInfo& info, const Fail& fail) const {
    if constexpr (Path::allows(kTables)) {  // else the Problem need have none
      check_row(info.position, problem_.tables[0].rows, fail);
      if (unlikely(uses(kSecondTable))) check_row(position(info, 1), problem_.tables[1].rows, fail);
    }
  }

  template <class Fail>
  ROPEKIT_INLINE void check_every_axis(const TokenInfo& info, const Fail& fail) const {
    ROPEKIT_NO_UNROLL
    for (int32_t axis = 0; axis < (uses(kAxes) ? positions_.axis_count : 1); ++axis) {
      const double value = real_position(info, axis);
      if (uses(kFractional) && value * 0 != 0) {
        fail(Fault::Kind::infinite_position, bit_cast<int64_t>(value), 0);
      } else if (uses(kMaxLength) && value + 1 > static_cast<double>(positions_.max_length)) {
        fail(Fault::Kind::short_seq_len, bit_cast<int64_t>(value), positions_.max_length);
      }
    }
  }

  // The low word is all of a valid entry, and is one load in either type.
  [[nodiscard]] ROPEKIT_INLINE int32_t low_word_of_boundary(uint32_t index) const {
    return static_cast<int32_t>(read_word(positions_.cu_seqlens.at({index, 0})));
  }

  // A search, so that the time follows the token count alone, however uneven the sequences are. The
  // loads of one step are in flight together, so cutting in four waits half as often as bisecting.
  [[nodiscard]] ROPEKIT_INLINE uint32_t last_sequence_up_to(uint32_t number) const {
    constexpr uint32_t kParts = 4;
    const uint32_t last = positions_.sequence_count - 1;
    uint32_t first = 0;
    ROPEKIT_NO_UNROLL
    for (uint32_t count = positions_.sequence_count; count > 1;) {
      count = ceil_div(count, kParts);
      uint32_t passed = 0;
      ROPEKIT_UNROLL
      for (uint32_t part = 1; part < kParts; ++part) {
        passed +=
            low_word_of_boundary(min(first + part * count, last)) <= static_cast<int32_t>(number)
                ? 1
                : 0;
      }
      first = min(first + passed * count, last);
    }
    return first;
  }

  ROPEKIT_INLINE void find_sequence(TokenInfo& info) const {
    const uint32_t number = info.token.inner;
    info.sequence = last_sequence_up_to(number);
    const int64_t start = boundary(info.sequence);
    const int64_t end = boundary(min(info.sequence + 1, positions_.sequence_count));
    info.index = number - static_cast<uint32_t>(start);
    // Padding is copied, and so is a malformed sequence, which check_boundary reports.
    if (start < 0 || start > number || end <= number || end > problem_.tokens.count) {
      info.action = is_absent(info.token) ? TokenAction::skip : TokenAction::copy;
    }
  }

  const Problem& problem_;
  const decltype(Problem::positions)& positions_;
};

template <class Path = AnyPath, class Problem>
ROPEKIT_INLINE TokenLookup<Path, Problem> lookup(const Problem& problem) {
  return TokenLookup<Path, Problem>(problem);
}

}  // namespace ropekit::core
