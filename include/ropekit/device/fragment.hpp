// A thread's part of a head, and its moves between memory and registers. The memory may be global
// or shared.
#pragma once

#include "ropekit/device/numbers.hpp"

#if defined(__CUDACC__)
#define ROPEKIT_DETAIL_MAY_ALIAS
#else
#define ROPEKIT_DETAIL_MAY_ALIAS [[gnu::may_alias]]
#endif

namespace ropekit::device {

inline constexpr int kMaxAccessBytes = 16;

// kWidth consecutive elements, moved by as few instructions as can be. kWidth is a power of two,
// and the address is aligned to the Vec's size, or to 16 bytes if that is less.
template <class T, int kWidth>
struct ROPEKIT_DETAIL_MAY_ALIAS alignas(sizeof(T) * kWidth < kMaxAccessBytes
                                            ? sizeof(T) * kWidth
                                            : kMaxAccessBytes) Vec {
  static_assert(kWidth > 0 && (kWidth & (kWidth - 1)) == 0);

  // Narrow elements travel in plain words, since nvcc splits the copy of a struct of halves.
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kPerWord = kBits >= 32 ? 1 : kBits * kWidth < 32 ? kWidth : 32 / kBits;
  using Word = detail::Conditional<kPerWord == 1, T,
                                   detail::Conditional<kPerWord * kBits == 16, uint16_t, uint32_t>>;
  Word words[kWidth / kPerWord];

  ROPEKIT_INLINE static Vec load(const T* from) { return *reinterpret_cast<const Vec*>(from); }
  ROPEKIT_INLINE void store(T* to) const { *reinterpret_cast<Vec*>(to) = *this; }

  // Widens the elements into values[0] to values[kWidth - 1].
  template <class Value>
  ROPEKIT_INLINE void unpack(Value* values) const {
    ROPEKIT_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const Word word = words[i / kPerWord];
      if constexpr (kPerWord == 1) {
        values[i] = static_cast<Value>(widen(word));
      } else if constexpr (kFormatOf<T> == Format::bfloat16) {
        values[i] = detail::bit_cast<float>(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
      } else {
        const auto code = static_cast<detail::Bits<T>>(word >> (i % kPerWord * kBits));
        values[i] = widen(detail::bit_cast<T>(code));
      }
    }
  }

  // Rounds as `narrow` does.
  template <class Value>
  ROPEKIT_INLINE static Vec pack(const Value* values) {
    Vec vec;
    ROPEKIT_UNROLL
    for (int i = 0; i < kWidth / kPerWord; ++i) vec.words[i] = word_of(values + i * kPerWord);
    return vec;
  }

 private:
  template <class Value>
  ROPEKIT_INLINE static Word word_of(const Value* values) {
    if constexpr (!detail::is_narrow<T>() || kPerWord == 1) {
      return narrow<T>(values[0]);
    } else {
      uint32_t word = 0;
      ROPEKIT_UNROLL
      for (int i = 0; i < kPerWord; i += 2) {
        word |= detail::encode<kFormatOf<T>>(static_cast<float>(values[i]),
                                             static_cast<float>(values[i + 1]))
                << (i * kBits);
      }
      return static_cast<Word>(word);
    }
  }
};

// Where a pair's two channels lie.
enum class Pairing {
  half,        // (j, j + rotary_dim / 2)
  interleaved  // (2j, 2j + 1)
};

// The first channels of a Fragment's two Vecs.
struct ChannelOffsets {
  uint32_t first;
  uint32_t second;
};

// Both channels of kPairs consecutive pairs, so that one thread can rotate them in place. Unpacked,
// it is an array of 2 * kPairs values in memory order.
template <class T, int kPairs>
struct Fragment {
  Vec<T, kPairs> first;
  Vec<T, kPairs> second;

  // Those of the fragment `index` of a window with `pairs` pairs, from the window's start.
  ROPEKIT_INLINE static ChannelOffsets offsets(Pairing pairing, uint32_t index, uint32_t pairs) {
    if (pairing == Pairing::half) return {index * kPairs, index * kPairs + pairs};
    return {index * 2 * kPairs, index * 2 * kPairs + kPairs};
  }

  ROPEKIT_INLINE static Fragment load(const T* row, ChannelOffsets at) {
    return {Vec<T, kPairs>::load(row + at.first), Vec<T, kPairs>::load(row + at.second)};
  }
  ROPEKIT_INLINE void store(T* row, ChannelOffsets at) const {
    first.store(row + at.first);
    second.store(row + at.second);
  }

  template <class Value>
  ROPEKIT_INLINE void unpack(Value (&values)[2 * kPairs]) const {
    first.unpack(values);
    second.unpack(values + kPairs);
  }
  template <class Value>
  ROPEKIT_INLINE static Fragment pack(const Value (&values)[2 * kPairs]) {
    return {Vec<T, kPairs>::pack(values), Vec<T, kPairs>::pack(values + kPairs)};
  }
};

// A pair's first and second channel.
template <class Value>
struct Pair {
  Value x;
  Value y;
};

// Pair `index` of an unpacked Fragment.
template <class Value, int kCount>
ROPEKIT_INLINE Pair<Value> pair_of(const Value (&values)[kCount], Pairing pairing, int index) {
  const bool half = pairing == Pairing::half;
  return {half ? values[index] : values[2 * index],
          half ? values[kCount / 2 + index] : values[2 * index + 1]};
}

}  // namespace ropekit::device

#undef ROPEKIT_DETAIL_MAY_ALIAS
