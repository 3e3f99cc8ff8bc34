// One validated call, as plain data. Both back ends run from this and check nothing again, apart
// from the positions and slots that only they can read.
#pragma once

#include "core/numbers.hpp"
#include "core/rotation.hpp"

namespace ropekit::core {

// Within these limits, the kernels count tokens, heads and channels in 32 bits.
inline constexpr int64_t kMaxTokens = (int64_t{1} << 31) - 1;
inline constexpr int64_t kMaxHeads = int64_t{1} << 17;
inline constexpr int64_t kMaxHeadSize = int64_t{1} << 20;

// Every layout has two token dimensions here. The inner one has the smaller stride in q, so tokens
// in their numbered order walk through memory.
struct Token {
  uint32_t outer;
  uint32_t inner;
};

struct TokenStrides {
  int64_t outer;
  int64_t inner;

  [[nodiscard]] ROPEKIT_INLINE int64_t at(Token token) const {
    return token.outer * outer + token.inner * inner;
  }
};

struct Tokens {
  uint32_t count;
  Divider inner;
  bool batch_is_inner;

  [[nodiscard]] ROPEKIT_INLINE Token at(uint32_t number) const {
    return {inner.quotient(number), inner.remainder(number)};
  }
};

// A [token, head, channel] tensor. A paged cache is one too: its tokens are (page, row).
struct Heads {
  void* data;
  TokenStrides token;
  int64_t head;
  int64_t channel;

  template <class T>
  [[nodiscard]] ROPEKIT_INLINE T* row(Token at, uint32_t head_index) const {
    return static_cast<T*>(data) + (token.at(at) + head_index * head);
  }
};

// One value per token, or per sequence (along strides.outer). Null data means "not given".
struct Indices {
  const void* data;
  TokenStrides strides;
  int32_t dtype;

  [[nodiscard]] ROPEKIT_INLINE IndexWords words_at(Token token, int64_t beyond = 0) const {
    return IndexWords::read(data, dtype == ROPEKIT_INT64, strides.at(token) + beyond);
  }
  [[nodiscard]] ROPEKIT_INLINE int64_t value(IndexWords words) const {
    return words.value(dtype == ROPEKIT_INT64);
  }
  [[nodiscard]] ROPEKIT_INLINE int64_t at(Token token) const { return value(words_at(token)); }
  [[nodiscard]] ROPEKIT_INLINE int64_t of_sequence(uint32_t sequence) const {
    return at({sequence, 0});
  }
};

struct Positions {
  bool plain;             // none of the next three, and neither offsets nor boundaries
  bool fractional;        // `given` holds floats
  bool tokens_end_early;  // ROPEKIT_TOKENS_END_AT_CU_SEQLENS
  bool ignores_index;     // a shift: every token starts from 0
  bool on_grid;           // a token's index is cut into a row and a column
  Indices given;
  int64_t offset;
  int64_t axis_stride;
  int32_t axis_count;  // at least 1
  Divider grid_width;
  Indices offsets;     // per token beside `given`, else per sequence
  Indices boundaries;  // cu_seqlens
  uint32_t sequence_count;
  int64_t max_length;  // positions lie below this, or the frequencies are wrong; 0 for no limit
};

struct Window {
  uint32_t pairs;
  Divider block_pairs;
  bool reads_adjacent;  // partners are neighbours in the input; else half a block apart
  bool writes_adjacent;
  bool has_blocks;  // more than one
  bool adjoint;
  bool eager;
};

struct Table {
  const void* data;
  int64_t sequence;
  int64_t row;
  int64_t column;
};

enum class Source : uint8_t { frequencies, cos_sin, angles };

// Pair j of block b reads columns u = b * block_step + j * pair_step and v = u + partner_step.
struct Tables {
  int32_t dtype;
  uint32_t block_step;
  uint32_t pair_step;
  uint32_t partner_step;  // 0 for one value per pair
  bool one_per_block;     // block b reads table b, at position axis b
  struct {
    Table cos;  // or the angles
    Table sin;
    int64_t rows;
  } of_axis[2];
};

struct Operand {
  Heads in;
  Heads out;  // null data: only cached
  uint32_t heads;
  uint32_t head_size;
  uint32_t window_start;
  uint32_t window_width;  // 0 for v
  bool in_place;
  bool visits_whole_head;  // the channels outside the window are copied, normalised or cached
};

enum OperandIndex : uint32_t { kQ, kK, kV, kOperandCount };

struct Norm {
  const void* weight;  // null: no norm
  int64_t head;        // the weight's strides
  int64_t channel;
  int32_t dtype;
  bool across_heads;
  bool weight_per_head;
  double weight_offset;
  double eps;
  double inverse_count;  // of the values under one root
};

struct Cache {
  Heads rows;  // null data: not cached
  int32_t dtype;
  double scale;
};

// The steps around the rotation.
struct Stages {
  Indices slots;
  Divider page_size;
  int64_t slot_count;
  bool data_is_paged;  // a shift: the operand is itself a cache, and a token lives at its slot
  Norm norms[kOperandCount];
  Cache caches[kOperandCount];
};

struct Problem {
  Tokens tokens;
  Window window;
  Source source;
  bool fused;  // the call has Stages
  int32_t dtype;
  double amplitude;
  Positions positions;
  Operand operands[kOperandCount];
  Tables tables;
};

// Whether the next token lies nearer than the next head, as in true bhsd memory.
ROPEKIT_INLINE bool is_head_major(const Problem& problem) {
  const Heads& q = problem.operands[kQ].in;
  const auto distance = [](int64_t stride) { return stride < 0 ? -stride : stride; };
  return q.token.inner != 0 && distance(q.token.inner) < distance(q.head);
}

// A rate is a fraction of a turn (Spectrum::turns) where that is exact enough. For float64 data and
// fractional positions it is the bits of Spectrum::radians.
struct Frequencies {
  uint64_t rates[kMaxPairs];
  uint8_t axis_of_pair[kMaxPairs];
};

struct Job {
  Problem problem{};
  Stages stages{};
  Frequencies frequencies;  // set only for Source::frequencies, and only up to window.pairs
  ropekit_device device{};
  void* stream = nullptr;
  ropekit_parallel_for parallel_for{};
};

// The backward pass of a norm. Its Job is the adjoint rotation, from the results' gradients to the
// inputs'. Each row of the workspace gathers the weight gradients of a fixed share of the tokens,
// for every channel of q and then of k.
struct NormBackward {
  struct Side {
    Heads input;
    void* weight_grad;   // optional
    int64_t grad_count;  // its elements
    int64_t grad_head;   // its strides
    int64_t grad_channel;
    int32_t grad_dtype;
    int64_t first_column;  // in a workspace row

    template <class Real>
    ROPEKIT_INLINE void write_weight_grad(int64_t weight, uint32_t head_size, Real sum) const {
      write_real(weight_grad, grad_dtype,
                 weight / head_size * grad_head + weight % head_size * grad_channel, sum);
    }
  } operands[2];
  void* workspace;
  int64_t workspace_columns;
  uint32_t workspace_rows;
};

// Rope.tables: the Job's coefficients, written out. A pair is a channel.
struct TableOutput {
  Heads cos;
  Heads sin;
  int32_t dtype;
};

}  // namespace ropekit::core
