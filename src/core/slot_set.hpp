// Finds the repeats among the slots of a shift, on the host and on the device. Sequences that share
// a prefix name its pages several times, and each cached key must still be rotated only once.
#pragma once

#include "core/tokens.hpp"

namespace ropekit::core {

// An open-addressing hash set that any number of threads fill at once, followed by its result: a
// copy of the slots in which only one token of each slot keeps it.
class SlotSet {
 public:
  static constexpr uint64_t kEmpty = ~uint64_t{0};

  // The table has two to four buckets for each token, so a probe sequence is short.
  static size_t words_for(uint32_t tokens) { return buckets_for(tokens) + ceil_div(tokens, 2U); }
  static size_t bytes_for(uint32_t tokens) { return words_for(tokens) * sizeof(uint64_t); }

  // Every one of the `words` must be kEmpty.
  SlotSet(uint64_t* words, uint32_t tokens)
      : buckets_(words),
        mask_(buckets_for(tokens) - 1),
        result_(reinterpret_cast<int32_t*>(words + buckets_for(tokens))) {}

  // The token that enters a slot first keeps it, unless another has a different delta for it.
  template <class Report>
  ROPEKIT_INLINE void insert(const Problem& problem, uint32_t number, const Report& report) const {
    const Token token = problem.tokens.at(number);
    TokenAction action = TokenAction::rotate;
    const int64_t slot =
        lookup(problem).resolve_slot(token, problem.slots.given.index(token), action, report);
    if (slot < 0) return;
    const uint64_t entry = static_cast<uint64_t>(slot) << 32 | number;
    for (uint64_t bucket = hash(slot);; ++bucket) {
      const uint64_t found = compare_and_swap(buckets_ + (bucket & mask_), kEmpty, entry);
      if (found == kEmpty) {
        compare_and_swap(result_ + number, kUnset, static_cast<int32_t>(slot));
        return;
      }
      if (found >> 32 != entry >> 32) continue;

      const auto owner = static_cast<uint32_t>(found);
      const View& deltas = problem.positions.given;
      if (deltas.data != nullptr && deltas.index(token) != deltas.index(problem.tokens.at(owner))) {
        // The owner may write its result before or after this. Either way it ends as kVetoed.
        const int32_t before = compare_and_swap(result_ + owner, kUnset, kVetoed);
        compare_and_swap(result_ + owner, before, kVetoed);
        report(Fault{Fault::Kind::two_deltas, number, slot, owner});
      }
      return;
    }
  }

  [[nodiscard]] View distinct_slots(const Tokens& tokens) const {
    return {{reinterpret_cast<char*>(result_), tokens.inner.divisor * int64_t{sizeof(int32_t)},
             sizeof(int32_t), 0, ROPEKIT_INT32}};
  }

 private:
  // A shift skips negative slots.
  static constexpr int32_t kUnset = -1;
  static constexpr int32_t kVetoed = -2;

  static uint64_t buckets_for(uint32_t tokens) {
    return tokens == 0 ? 0 : std::bit_ceil(uint64_t{2} * tokens);
  }

  // Slots come in strided runs, which a single multiplication can leave clustered.
  ROPEKIT_INLINE static uint64_t hash(int64_t slot) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const uint64_t product = static_cast<uint64_t>(slot) * kGoldenRatio;
    return (product ^ product >> 32) * kGoldenRatio >> 32;
  }

  // Returns the old value. The host inserts from one thread.
  template <class T>
  ROPEKIT_INLINE static T compare_and_swap(T* address, T expected, T desired) {
#if defined(__CUDA_ARCH__)
    using Word = std::conditional_t<sizeof(T) == 8, unsigned long long, int>;
    return atomicCAS(reinterpret_cast<Word*>(address), expected, desired);
#else
    T old;
    memcpy(&old, address, sizeof old);
    if (old == expected) memcpy(address, &desired, sizeof desired);
    return old;
#endif
  }

  uint64_t* buckets_;  // the slot in the high word, and its owner's number in the low one
  uint64_t mask_;
  int32_t* result_;
};

}  // namespace ropekit::core
