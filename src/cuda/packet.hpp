// kWidth consecutive elements, moved by one memory instruction and converted in registers.
#pragma once

#include "core/numbers.hpp"

#if defined(__CUDACC__)
#define ROPEKIT_MAY_ALIAS
#else
#define ROPEKIT_MAY_ALIAS [[gnu::may_alias]]
#endif

namespace ropekit::cuda {

inline constexpr int kWidestAccess = 16;

// Narrow elements travel in plain 32-bit words: nvcc splits the copy of a struct of halves.
template <class T, int kWidth>
struct ROPEKIT_MAY_ALIAS alignas(core::least<size_t>(sizeof(T) * kWidth, kWidestAccess)) Packet {
  static constexpr int kPerWord = sizeof(T) >= 4 ? 1 : core::least<int>(kWidth, 4 / sizeof(T));
  static constexpr int kBits = 8 * sizeof(T);
  using Word = std::conditional_t<kPerWord == 1, T,
                                  std::conditional_t<kPerWord * kBits == 16, uint16_t, uint32_t>>;

  Word words[kWidth / kPerWord];

  template <class Real>
  ROPEKIT_INLINE void unpack(Real* values) const {
    ROPEKIT_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const Word word = words[i / kPerWord];
      if constexpr (kPerWord == 1) {
        values[i] = static_cast<Real>(core::widen(word));
      } else if constexpr (std::is_same_v<T, core::BFloat16>) {
        values[i] = core::bit_cast<float>(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
      } else {
        values[i] = core::widen(static_cast<T>(static_cast<uint16_t>(word >> (i % 2 * 16))));
      }
    }
  }

  template <class Real>
  ROPEKIT_INLINE static Packet pack(const Real* values) {
    Packet packet;
    ROPEKIT_UNROLL
    for (int i = 0; i < kWidth / kPerWord; ++i) packet.words[i] = word_of(values + i * kPerWord);
    return packet;
  }

 private:
  template <class Real>
  ROPEKIT_INLINE static Word word_of(const Real* values) {
    if constexpr (kPerWord == 1) {
      return core::narrow<T>(values[0]);
#if defined(__CUDA_ARCH__)
    } else if constexpr (sizeof(T) == 2) {
      const auto low = static_cast<float>(values[0]);
      const auto high = static_cast<float>(values[1]);
      uint32_t word;
      if constexpr (std::is_same_v<T, core::BFloat16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
      }
      return word;
#endif
    } else {
      uint32_t word = 0;
      ROPEKIT_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        word |= static_cast<uint32_t>(core::narrow<T>(values[i])) << (i * kBits);
      }
      return static_cast<Word>(word);
    }
  }
};

// Where in a head a thread's packets start, in channels.
struct Spots {
  uint32_t first;
  uint32_t gap;  // to the second
  bool has_second;

  // For a pointer that is already at the first packet.
  [[nodiscard]] ROPEKIT_INLINE Spots from_first() const { return {0, gap, has_second}; }
};

// Lets a load skip the test of which memory an address is in.
template <class T>
ROPEKIT_INLINE T* in_global(T* address) {
#if defined(__CUDA_ARCH__)
  return static_cast<T*>(__cvta_global_to_generic(reinterpret_cast<size_t>(address)));
#else
  return address;
#endif
}

// Unlike a load, this holds no register, and no later load waits for it.
ROPEKIT_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

template <class Real>
struct Pair {
  Real p;
  Real q;
};

// `values` holds a unit's two packets in memory order.
template <class Real, int kCount>
ROPEKIT_INLINE Pair<Real> pair_of(const Real (&values)[kCount], int pair, bool adjacent) {
  return {adjacent ? values[2 * pair] : values[pair],
          adjacent ? values[2 * pair + 1] : values[kCount / 2 + pair]};
}

// Only single elements are ever strided.
template <int kWidth, class T>
ROPEKIT_INLINE T* at_channel(T* head, int64_t channel_stride, uint32_t channel) {
  return kWidth == 1 ? head + channel * channel_stride : head + channel;
}

// A thread's share of one head. An absent packet reads as zeros.
template <class T, int kWidth>
struct Share {
  using Piece = Packet<T, kWidth>;
  Piece first;
  Piece second;

  ROPEKIT_INLINE static Share load(const T* head, int64_t stride, Spots spots) {
    const T* from = at_channel<kWidth>(head, stride, spots.first);
    Share share{*piece(from), {}};
    if (spots.has_second) share.second = *piece(at_channel<kWidth>(from, stride, spots.gap));
    return share;
  }
  ROPEKIT_INLINE void store(T* head, int64_t stride, Spots spots) const {
    T* to = at_channel<kWidth>(head, stride, spots.first);
    *piece(to) = first;
    if (spots.has_second) *piece(at_channel<kWidth>(to, stride, spots.gap)) = second;
  }

  template <class Real>
  ROPEKIT_INLINE void unpack(Real (&values)[2 * kWidth]) const {
    first.unpack(values);
    second.unpack(values + kWidth);
  }
  template <class Real>
  ROPEKIT_INLINE static Share pack(const Real (&values)[2 * kWidth]) {
    return {Piece::pack(values), Piece::pack(values + kWidth)};
  }

 private:
  template <class Element>
  ROPEKIT_INLINE static auto* piece(Element* address) {
#if defined(__CUDA_ARCH__)
    __builtin_assume(__isGlobal(address));
#endif
    using Result = std::conditional_t<std::is_const_v<Element>, const Piece, Piece>;
    return reinterpret_cast<Result*>(address);
  }
};

}  // namespace ropekit::cuda
