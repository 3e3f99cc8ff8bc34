// What the epilogue does to a QKV projection's product, as plain data. A row of the product is a
// token, and its columns are the heads of q, then of k, then of v.
#pragma once

#include "ropekit/device.hpp"

namespace ropekit::epilogue {

// Only a hint, so the address need not be valid.
ROPEKIT_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.L1 [%0];" : : "l"(address));
#endif
}

// A bias or a weight, with consecutive values for a head's channels and aligned to two of them; or
// scales, with one value for a head.
struct Parameter {
  const void* data = nullptr;  // null: not given
  bool is_float32 = false;     // else of the data's type
  uint32_t head_stride = 0;    // in elements; 0 if the heads share it

  template <class Element>
  [[nodiscard]] ROPEKIT_INLINE const Element* of_head(uint32_t head) const {
    return static_cast<const Element*>(data) + uint64_t{head} * head_stride;
  }
};

enum class NormKind { none, rms, layer };

// Of each head, before the rotation: normalised * (weight + weight_offset) + bias.
struct Norm {
  NormKind kind = NormKind::none;
  float eps = 0;
  float weight_offset = 0;
  Parameter weight;  // not given: 1
  Parameter bias;
};

// [pages, page_size, heads, head_size], holding value / scale. Strides count bytes. Each head is
// dense, and aligned to 8 elements.
struct Output {
  void* data = nullptr;
  device::Format format = device::Format::unknown;  // e4m3 or e5m2; any other means the data's
  bool by_slot = false;                             // else by the token's row in the product
  device::Divider page_size;                        // by default, each token is a page
  int64_t page_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  float scale = 1;
  Parameter scales;  // in place of `scale`; a head whose scale is not valid is not stored

  template <class T>
  [[nodiscard]] ROPEKIT_INLINE float scale_of(uint32_t head) const {
    if (scales.data == nullptr) return scale;
    return scales.is_float32 ? *scales.of_head<float>(head)
                             : device::widen(*scales.of_head<T>(head));
  }
};

struct Operand {
  uint32_t heads = 0;
  Parameter bias;  // the projection's
  Norm norm;
  Output output;
};

enum OperandIndex : uint32_t { kQ, kK, kV, kOperandCount };

// Registers have no addresses, so each place that a window may have is code of its own. Those
// compiled start and end on a quarter of the head.
ROPEKIT_INLINE constexpr bool allows_window(uint32_t head_size, uint32_t start, uint32_t width) {
  return start % (head_size / 4) == 0 && width % (head_size / 4) == 0 && start + width <= head_size;
}

// The rotation. A whole device::Frequencies would take too much of a kernel's 4 KB of parameters.
struct Window {
  static constexpr int kMaxPairs = 128;

  device::Pairing pairing;
  uint32_t start;  // the first rotated channel
  uint32_t pairs;
  uint32_t axis_count;
  float amplitude;
  // Half pairs are counted from the window's start. Interleaved ones are counted from the head's,
  // and those outside the window have the frequency 0.
  uint8_t axis[kMaxPairs];
  uint64_t turns[kMaxPairs];

  ROPEKIT_INLINE static Window of(const device::Frequencies& frequencies, device::Pairing pairing,
                                  uint32_t start = 0) {
    Window window{pairing,
                  start,
                  static_cast<uint32_t>(frequencies.pairs),
                  static_cast<uint32_t>(frequencies.axis_count),
                  static_cast<float>(frequencies.amplitude),
                  {},
                  {}};
    for (uint32_t pair = 0; pair < window.pairs; ++pair)
      window.set(pair, frequencies.axis[pair], frequencies.turns[pair]);
    return window;
  }

  ROPEKIT_INLINE void set(uint32_t pair, uint32_t its_axis, uint64_t its_turns) {
    const uint32_t entry = pairing == device::Pairing::half ? pair : start / 2 + pair;
    if (entry >= kMaxPairs) return;  // allows_window refuses such a window
    axis[entry] = static_cast<uint8_t>(its_axis);
    turns[entry] = its_turns;
  }
};

struct HeadPlace {
  uint32_t operand;  // kOperandCount past the last head
  uint32_t index;    // in that operand
};

struct Arguments {
  Operand operands[kOperandCount];
  Window window{};

  // Of a head that is counted along the whole product.
  [[nodiscard]] ROPEKIT_INLINE HeadPlace place_of(uint32_t head) const {
    HeadPlace place{kQ, head};
    ROPEKIT_UNROLL
    for (uint32_t operand = kQ; operand < kOperandCount; ++operand) {
      const uint32_t heads = operands[operand].heads;
      if (place.operand == operand && place.index >= heads)
        place = {operand + 1, place.index - heads};
    }
    return place;
  }
};

// The simplest source of positions and slots. A type of your own needs the same members.
struct TokenArrays {
  const int64_t* positions;  // [axes, tokens]
  int64_t axis_stride;
  const int64_t* slots;  // null without a cache; a negative one marks padding
  int32_t slot_count;    // of the caches

  struct Token {
    const int64_t* positions;
    int64_t axis_stride;
    int32_t slot;  // negative: nothing is cached
    bool rotates;  // else it passes through, with no norm either

    [[nodiscard]] ROPEKIT_INLINE int64_t position(uint32_t axis) const {
      return positions[axis * axis_stride];
    }
  };

  ROPEKIT_INLINE void prefetch(uint32_t row) const {
    epilogue::prefetch(positions + row);
    if (slots != nullptr) epilogue::prefetch(slots + row);
  }

  [[nodiscard]] ROPEKIT_INLINE Token at(uint32_t row) const {
    const int64_t slot = slots != nullptr ? slots[row] : 0;
    return {positions + row, axis_stride,
            slot >= 0 && slot < slot_count ? static_cast<int32_t>(slot) : -1, slot >= 0};
  }
};

}  // namespace ropekit::epilogue
