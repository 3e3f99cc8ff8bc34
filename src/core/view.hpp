// How the engine addresses a tensor. Strides count bytes, and null data means "not given".
#pragma once

#include <bit>

#include "core/dtypes.hpp"

namespace ropekit::core {

// Every layout has two token dimensions here. The inner one has the smaller stride in q, so tokens
// in their numbered order walk through memory.
struct Token {
  uint32_t outer;
  uint32_t inner;
};

// Four aligned bytes of a value of any type.
ROPEKIT_INLINE uint32_t read_word(const char* address) {
  uint32_t word;
  memcpy(&word, __builtin_assume_aligned(in_global_memory(address), sizeof word), sizeof word);
  return word;
}

// An int32 or int64 as it was loaded, with no branch on the type and no arithmetic. So a GPU can
// start other loads before it has to wait for this one. An int32 is read twice, and its second copy
// becomes the sign.
struct RawIndex {
  uint32_t low;
  uint32_t high;
};

// Every tensor has the dimensions [outer, inner, head, channel], some of them with stride 0:
//
//   q, k, v, results    token, token, head, channel
//   a paged cache       page, row, head, channel
//   a table             sequence, position, head, column
//   positions, slots    token, token, position axis
template <class Stride>
struct Strided {
  char* data;
  Stride outer;
  Stride inner;
  Stride head;
  int32_t dtype;

  [[nodiscard]] ROPEKIT_INLINE int64_t offset_of(Token token, uint32_t head_index = 0) const {
    return int64_t{token.outer} * outer + int64_t{token.inner} * inner + int64_t{head_index} * head;
  }
  [[nodiscard]] ROPEKIT_INLINE char* at(Token token, uint32_t head_index = 0) const {
    return data + offset_of(token, head_index);
  }

  [[nodiscard]] ROPEKIT_INLINE RawIndex load_index(Token token, uint32_t axis = 0) const {
    static_assert(std::endian::native == std::endian::little);
    const char* address = at(token, axis);
    return {read_word(address), read_word(address + (dtype == ROPEKIT_INT64 ? 4 : 0))};
  }
  [[nodiscard]] ROPEKIT_INLINE int64_t decode(RawIndex raw) const {
    const int32_t top = static_cast<int32_t>(raw.high) >> (dtype == ROPEKIT_INT64 ? 0 : 31);
    return static_cast<int64_t>(static_cast<uint64_t>(top) << 32 | raw.low);
  }
  [[nodiscard]] ROPEKIT_INLINE int64_t index(Token token, uint32_t axis = 0) const {
    return decode(load_index(token, axis));
  }
};

struct View : Strided<int64_t> {
  using Scalar = double;  // the type of the Problem's eps, scales and other numbers

  int64_t channel;

  template <class Element>
  [[nodiscard]] ROPEKIT_INLINE int64_t channel_stride() const {
    return channel;
  }
};

// For a GPU's fast paths. A 32-bit stride takes one multiplication and not three, and the smaller
// parameters take fewer misses in the constant cache.
struct CompactView : Strided<uint32_t> {
  using Scalar = float;  // which spares each thread the conversions

  template <class Element>
  [[nodiscard]] ROPEKIT_INLINE uint32_t channel_stride() const {
    return sizeof(Element);
  }
};

// A tensor that all tokens share: a norm's weight or bias, or scales.
struct SharedValues {
  char* data;
  int32_t dtype;
  int64_t head;
  int64_t channel;
};

}  // namespace ropekit::core
