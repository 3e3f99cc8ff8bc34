// A thread's place in the Tiling of plan.hpp.
#pragma once

#include "cuda/kernel_args.hpp"

namespace ropekit::gpu {

// CUDA's built-in indices, and the block's shared memory.
struct ThreadContext {
  Dim3 thread;
  Dim3 block;
  Dim3 block_size;
  Dim3 grid_size;
  char* shared;

  template <class T>
  [[nodiscard]] ROPEKIT_INLINE T* shared_at(uint32_t bytes) const {
    return reinterpret_cast<T*>(shared + bytes);
  }
};

// Where in a head a thread's two Vecs start.
struct Channels {
  uint32_t first;
  uint32_t gap;  // to the second
  bool has_second;
};

struct ThreadWork {
  uint32_t operand;
  uint32_t row;  // in its operand
  uint32_t first_head;
  int32_t heads;      // not positive: the thread has no data
  uint32_t segment;   // in its heads
  uint32_t fragment;  // in the window, if it rotates
  bool rotates;
  bool normalizes;
  Channels in;
  Channels out;  // differs for interleaved_to_half
};

ROPEKIT_INLINE uint32_t row_block_of(const Tiling& tiling, const ThreadContext& context) {
  return context.block.y + tiling.row_blocks_along_x.remainder(context.block.x);
}

template <int kWidth>
ROPEKIT_INLINE Channels channels_of(device::Pairing pairing, uint32_t start, uint32_t fragment,
                                    uint32_t pairs) {
  const auto [first, second] = device::Fragment<float, kWidth>::offsets(pairing, fragment, pairs);
  return {start + first, second - first, true};
}

template <int kWidth, class Path>
ROPEKIT_INLINE Channels window_channels(const core::ProblemSettings& problem,
                                        device::Pairing pairing, uint32_t start,
                                        uint32_t fragment) {
  if (!Path::uses(problem, kBlocks) || pairing == device::Pairing::interleaved) {
    return channels_of<kWidth>(pairing, start, fragment, problem.window.pairs);
  }
  // Each earlier block has a second half to skip.
  const core::Divider& pairs = problem.window.block_pairs;
  return channels_of<kWidth>(pairing, start + pairs.quotient(fragment * kWidth) * pairs.divisor,
                             fragment, pairs.divisor);
}

// That of the thread at `lane` in a token's `row`.
template <int kWidth, class Path, class Problem>
ROPEKIT_INLINE ThreadWork find_work(const Problem& problem, const Tiling& tiling,
                                    uint32_t heads_per_thread, uint32_t lane, uint32_t row) {
  const bool in_v = Path::allows(kStore) && row >= tiling.first_row[core::kV];
  const bool in_k = row >= tiling.first_row[core::kK];
  ThreadWork work{.operand = in_v   ? core::kV
                             : in_k ? core::kK
                                    : core::kQ,
                  .fragment = lane,
                  .rotates = !in_v};
  const auto& operand = problem.operands[work.operand];
  row -= in_v ? tiling.first_row[core::kV] : in_k ? tiling.first_row[core::kK] : 0;
  work.row = row;

  // Tested only at compile time, since the code for segments also suits a head with just one.
  constexpr bool kHasSegments = Path::allows(kSegments);
  const uint32_t window_segments = in_v ? 0 : tiling.window_segments;
  bool has_data = !Path::allows(kNorm) || lane < tiling.lanes;
  if constexpr (kHasSegments) {
    const uint32_t head_group = tiling.rows_per_head[work.operand].quotient(row);
    work.segment = row - head_group * tiling.rows_per_head[work.operand].divisor;
    work.rotates = work.segment < window_segments;
    row = head_group;
  }
  if (Path::allows(kUnsharedRotations) && work.rotates) {
    work.fragment += work.segment * tiling.lanes;
    has_data &= work.fragment * kWidth < problem.window.pairs;
  }

  const device::Pairing pairing = core::input_pairing<Path>(problem);
  work.in = window_channels<kWidth, Path>(problem, pairing, operand.window_start, work.fragment);
  work.out = in_v ? work.in
                  : window_channels<kWidth, Path>(problem, core::output_pairing<Path>(problem),
                                                  operand.window_start, work.fragment);
  if constexpr (kHasSegments) {
    // With no branch, and with its settings loaded together: the data's loads wait for this.
    const core::OperandShape shape{.window_start = core::opaque(operand.window_start),
                                   .window_width = core::opaque(operand.window_width)};
    const uint32_t visited = core::opaque(tiling.visited_unrotated[work.operand]);
    // Among the unrotated channels, a segment is laid out as if it were a window.
    const uint32_t start = (work.segment - window_segments) * 2 * tiling.segment_pairs;
    const Channels among = channels_of<kWidth>(pairing, start, lane, tiling.segment_pairs);
    const uint32_t first = shape.unrotated_channel(among.first);
    const uint32_t second = among.first + among.gap;
    const Channels unrotated{first, shape.unrotated_channel(second) - first, second < visited};
    work.in = work.rotates ? work.in : unrotated;
    work.out = work.rotates ? work.out : unrotated;
    has_data &= work.rotates || among.first < visited;
  }
  work.normalizes = Path::uses(problem, kNorm) && !in_v;
  if constexpr (Path::allows(kPartialNorm)) {
    const core::NormOver over = operand.norm.over;
    work.normalizes =
        over != core::NormOver::nothing && !(over == core::NormOver::unrotated && work.rotates);
  }
  work.first_head = row * heads_per_thread;
  work.heads = core::min(static_cast<int32_t>(operand.heads - work.first_head),
                         static_cast<int32_t>(has_data ? heads_per_thread : 0));
  return work;
}

// The passes over a norm group. With kMultiPassNorm each is a round of visits to the block's rows,
// since an in-place store would overwrite inputs that a sum still needs. Otherwise one visit does
// them all.
template <class Path>
class NormPasses {
 public:
  enum Pass : uint32_t { kMean, kSums, kWrite };

  ROPEKIT_INLINE NormPasses(const core::ProblemSettings& problem, const Tiling& tiling)
      : steps_(Path::allows(kMultiPassNorm) ? tiling.steps : 1),
        pass_(Path::uses(problem, kLayerNorm) ? kMean : kSums) {}

  [[nodiscard]] ROPEKIT_INLINE bool does(Pass pass) const { return steps_ == 1 || pass == pass_; }
  [[nodiscard]] ROPEKIT_INLINE bool starts_pass() const { return step_ == 0; }
  [[nodiscard]] ROPEKIT_INLINE bool ends_pass() const { return step_ + 1 == steps_; }

  [[nodiscard]] ROPEKIT_INLINE uint32_t row(const Tiling& tiling,
                                            const ThreadContext& context) const {
    return (row_block_of(tiling, context) * steps_ + step_) * context.block_size.y +
           context.thread.y;
  }

  // Each returns false after its last visit.
  ROPEKIT_INLINE bool next_step() {
    step_ = ends_pass() ? 0 : step_ + 1;
    return step_ != 0;
  }
  ROPEKIT_INLINE bool next() {
    return core::unlikely(steps_ > 1) && (next_step() || ++pass_ <= kWrite);
  }

 private:
  uint32_t steps_;
  uint32_t step_ = 0;
  uint32_t pass_;
};

}  // namespace ropekit::gpu
