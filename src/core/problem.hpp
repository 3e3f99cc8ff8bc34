// One validated call, as plain data. Both back ends run from this and check nothing again, apart
// from the positions, slots and scales that only they can read.
//
// The structs that hold views are templates, so that a GPU can have them with CompactViews. Their
// fields are in the order that a decode step reads them.
#pragma once

#include "core/frequencies.hpp"
#include "core/norm.hpp"
#include "ropekit/device/quantize.hpp"
#include "ropekit/device/rotate.hpp"

namespace ropekit::core {

using device::Divider;

// Within these limits, the kernels count tokens, heads and channels in 32 bits.
inline constexpr int64_t kMaxTokens = (int64_t{1} << 31) - 1;
inline constexpr int64_t kMaxHeads = int64_t{1} << 17;
inline constexpr int64_t kMaxHeadSize = int64_t{1} << 20;

struct Tokens {
  uint32_t count;
  Divider inner;
  bool batch_is_inner;

  [[nodiscard]] ROPEKIT_INLINE Token at(uint32_t number) const {
    return {inner.quotient(number), inner.remainder(number)};
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t number_of(Token token) const {
    return token.outer * inner.divisor + token.inner;
  }
};

struct Window {
  uint32_t pairs;  // 0: nothing is rotated
  Divider block_pairs;
};

struct PositionSettings {
  int64_t offset;
  int64_t max_length;  // at this position and beyond, the frequencies would be wrong
  uint32_t sequence_count;
  int32_t axis_count;  // at least 1
  Divider grid_width;
};

template <class V>
struct BasicPositions : PositionSettings {
  V given;
  V offsets;     // per token beside `given`, else per sequence along `outer`
  V cu_seqlens;  // along `outer`
};

template <class V>
struct BasicSlots {
  V given;
  Divider page_size;
  uint32_t count;  // in a cache
};

// Pair j of block b reads column u = b * block_step + j * pair_step for its first channel, and
// u + partner_step for its second.
struct TableColumns {
  uint32_t block_step;
  uint32_t pair_step;
  uint32_t partner_step;  // 0 for one value per pair
};

template <class V>
struct BasicTable {
  V cos;  // or the angles
  V sin;
  int64_t rows;
};

// Where an operand's values go. It holds value / scale.
template <class V>
struct BasicOutput {
  V rows;
  typename V::Scalar scale;
  SharedValues scales;  // in place of `scale`

  template <class Real>
  [[nodiscard]] ROPEKIT_INLINE Real scale_of(uint32_t head) const {
    return scales.data == nullptr ? static_cast<Real>(scale)
                                  : read_real<Real>(scales.data + head * scales.head, scales.dtype);
  }
};

enum OutputIndex : uint32_t { kResult, kCache, kOutputCount };  // by token, and by slot
enum OperandIndex : uint32_t { kQ, kK, kV, kOperandCount };

struct OperandShape {
  uint32_t heads;
  uint32_t head_size;
  uint32_t window_start;
  uint32_t window_width;  // 0 for v
  bool in_place;
  bool visits_whole_head;  // the channels outside the window are copied, normalised or cached

  [[nodiscard]] ROPEKIT_INLINE uint32_t visited_unrotated() const {
    return visits_whole_head ? head_size - window_width : 0;
  }
  // The number of a channel outside the window among all such channels, and the reverse.
  [[nodiscard]] ROPEKIT_INLINE uint32_t unrotated_index(uint32_t channel) const {
    return channel < window_start ? channel : channel - window_width;
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t unrotated_channel(uint32_t index) const {
    return index < window_start ? index : index + window_width;
  }
};

template <class V>
struct BasicOperand : OperandShape {
  V in;
  BasicOutput<V> outputs[kOutputCount];
  BasicNorm<typename V::Scalar> norm;
};

struct ProblemSettings {
  Features features;
  // The factors on a frequency's cosine and sine. The adjoint negates the second.
  device::CosSin<double> amplitude;
  Tokens tokens;
  Window window;
  TableColumns columns;
  int32_t dtype;  // of the operands
};

template <class V>
struct BasicProblem : ProblemSettings {
  BasicPositions<V> positions;
  BasicSlots<V> slots;
  BasicOperand<V> operands[kOperandCount];
  BasicTable<V> tables[2];  // for each position axis

  [[nodiscard]] ROPEKIT_INLINE bool uses(Features any) const { return (features & any) != 0; }
};

using Positions = BasicPositions<View>;
using Output = BasicOutput<View>;
using Operand = BasicOperand<View>;
using Problem = BasicProblem<View>;

template <class Path>
ROPEKIT_INLINE device::Pairing input_pairing(const ProblemSettings& problem) {
  return Path::uses(problem, kReadsInterleaved) ? device::Pairing::interleaved
                                                : device::Pairing::half;
}

template <class Path>
ROPEKIT_INLINE device::Pairing output_pairing(const ProblemSettings& problem) {
  return Path::uses(problem, kWritesInterleaved) ? device::Pairing::interleaved
                                                 : device::Pairing::half;
}

// Whether the next token lies nearer than the next head, as in true bhsd memory.
ROPEKIT_INLINE bool is_head_major(const Problem& problem) {
  const View& q = problem.operands[kQ].in;
  const auto distance = [](int64_t stride) { return stride < 0 ? -stride : stride; };
  return q.inner != 0 && distance(q.inner) < distance(q.head);
}

// Each pair's frequency and position axis. A word holds Frequencies::turns, or the bits of
// Frequencies::inv_freq where `needs_radians` says so.
template <int kPairs>
struct EncodedFrequencies {
  static constexpr uint32_t kAxesPerWord = 8;
  static constexpr uint32_t kAxisBits = 4;
  uint32_t axes[kPairs / kAxesPerWord];
  alignas(device::kMaxAccessBytes) uint64_t words[kPairs];

  // From the element of `axes` that holds it.
  ROPEKIT_INLINE static uint32_t axis_in(uint32_t axes_word, uint32_t pair) {
    return axes_word >> (pair % kAxesPerWord * kAxisBits) & ((1U << kAxisBits) - 1);
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t axis_of(uint32_t pair) const {
    return axis_in(axes[pair / kAxesPerWord], pair);
  }
};

struct Job {
  Problem problem{};
  EncodedFrequencies<kMaxPairs> frequencies;  // only without kTables, and up to window.pairs
  ropekit_device device{};
  void* stream = nullptr;
  ropekit_parallel_for parallel_for{};
};

}  // namespace ropekit::core
