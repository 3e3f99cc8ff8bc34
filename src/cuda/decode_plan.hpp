// The plan for a decode step: a call too small to fill the GPU, and so bound by latency.
//
// Such a launch costs about 3 ns for each instruction that a thread runs, because code and
// parameters both come from cold caches. So the host boils the Job down to a few cache lines, from
// which any address is two or three multiply-adds away. A thread finds its own coefficients, which
// repeats work but needs no barrier.
//
//   threadIdx.x  a unit        blockIdx.y  further rows
//   threadIdx.y  a row         blockIdx.x  a token
#pragma once

#include <optional>

#include "cuda/plan.hpp"

namespace ropekit::cuda {

inline constexpr int kDecodeWidth = 4;       // elements in a packet
inline constexpr uint32_t kDecodeHeads = 2;  // in a row
inline constexpr uint32_t kDecodeThreads = 128;
inline constexpr uint32_t kDecodeMostPairs = kDecodeWidth * kWarp;

// An address with strides in bytes. `inner` counts heads, or the rows of a table.
struct Strided {
  uint64_t base;  // 0: absent
  uint32_t token;
  uint32_t inner;

  template <class T>
  [[nodiscard]] ROPEKIT_INLINE T* at(uint32_t token_index, uint32_t inner_index) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a base may lie before its array
    return reinterpret_cast<T*>(base + uint64_t{token_index} * token +
                                uint64_t{inner_index} * inner);
  }
};

// One int32 or int64 per token. `inner` leads to its high word, and is 0 for an int32.
struct TokenIndices : Strided {
  [[nodiscard]] ROPEKIT_INLINE core::IndexWords read(uint32_t token_index) const {
    if (base == 0) return {};
    return {core::read_word(in_global(at<const uint32_t>(token_index, 0))),
            core::read_word(in_global(at<const uint32_t>(token_index, 1)))};
  }
  [[nodiscard]] ROPEKIT_INLINE int64_t value(core::IndexWords words) const {
    return words.value(inner != 0);
  }
};

// The heads of q, k and v are numbered in one run, each operand's from a whole row. Every base
// address is moved to where head 0 of that run would be, and to the start of the window.
struct DecodeCall {
  uint32_t first_head_of_k;
  uint32_t first_head_of_v;
  uint32_t end_heads[core::kOperandCount];
  uint32_t half_window;
  float cos_factor;  // the amplitude
  float sin_factor;  // negated for the adjoint

  // A position is offset + token * position_step, plus its entry in `positions`.
  TokenIndices positions;
  int64_t offset;
  uint32_t position_step;

  struct alignas(16) Operand {
    Strided in;
    Strided out;
  } operands[core::kOperandCount];

  struct Tables {
    Strided cos;
    Strided sin;
    uint32_t rows;
    uint32_t pair_step;  // 2 where a pair's values are neighbours, else 1
    uint32_t gap;        // from a unit's first packet to its second, in elements
    bool are_float32;    // else they have the data's type
    bool adjoint;
    bool eager;
  } tables;

  struct alignas(16) OperandStages {
    uint64_t weight;
    uint64_t page_stride;
    Strided cache;  // `token` is the row in a page
  } stages[core::kOperandCount];
  TokenIndices slots;
  core::Divider page_size;
  uint32_t slot_count;
  core::Root<float> root;
  float weight_offset;
  bool has_norm;
  bool caches_convert;  // to another type, or by a scale
};

struct DecodePlan {
  LaunchShape shape;
  DecodeCall call;
};

// Nothing if the call is large, or has an option that a DecodeCall cannot hold.
std::optional<DecodePlan> plan_decode(const core::Job& job, const DeviceTraits& device);

}  // namespace ropekit::cuda
