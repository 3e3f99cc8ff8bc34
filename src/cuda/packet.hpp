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

// Two channels of a head, each the start of a packet. kAbsent stands for no packet.
struct Spots {
  static constexpr int32_t kAbsent = -1;
  int32_t first;
  int32_t second;
};

// A thread's share of one head. An absent packet reads as zeros.
template <class T, int kWidth>
struct Share {
  using Piece = Packet<T, kWidth>;
  Piece first;
  Piece second;

  ROPEKIT_INLINE static Share load(const T* head, int64_t channel_stride, Spots spots) {
    Share share{*piece(head, channel_stride, spots.first), {}};
    if (spots.second != Spots::kAbsent) share.second = *piece(head, channel_stride, spots.second);
    return share;
  }
  ROPEKIT_INLINE void store(T* head, int64_t channel_stride, Spots spots) const {
    *piece(head, channel_stride, spots.first) = first;
    if (spots.second != Spots::kAbsent) *piece(head, channel_stride, spots.second) = second;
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
  // Only single elements are ever strided.
  template <class Element>
  ROPEKIT_INLINE static auto* piece(Element* head, int64_t channel_stride, int32_t channel) {
    Element* address = head + (kWidth == 1 ? channel * channel_stride : channel);
#if defined(__CUDA_ARCH__)
    __builtin_assume(__isGlobal(address));
#endif
    using Result = std::conditional_t<std::is_const_v<Element>, const Piece, Piece>;
    return reinterpret_cast<Result*>(address);
  }
};

}  // namespace ropekit::cuda
