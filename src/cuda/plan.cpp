#include "cuda/plan.hpp"

#include <algorithm>
#include <bit>

#include "core/error.hpp"
#include "core/tensors.hpp"
#include "cuda/access.hpp"

namespace ropekit::gpu {
namespace {

using core::ceil_div;
using core::kOperandCount;
using core::NormOver;

constexpr uint32_t kMaxLanes = 128;        // along x; a norm's shuffles allow only a warp
constexpr uint32_t kMaxBlockTokens = 64;   // CUDA's limit along z
constexpr uint32_t kMaxGridRows = 65535;   // and along a grid's y and z
constexpr uint32_t kMaxHeadMajorRows = 4;  // so that a block reads several tokens of each head
constexpr uint32_t kMaxShuffledRows = 4;   // up to here, shuffles add in the order of RowSums
constexpr uint32_t kMaxOwnRotationThreads = 256;  // for their rotations to fit in shared memory

// Small blocks keep a multiprocessor's phases apart: some load while others compute.
constexpr uint32_t kSmallestBlock = 64;
constexpr uint32_t kUsualBlock = 128;
constexpr uint32_t kLargestUsualBlock = 160;
constexpr uint64_t kThreadsToFillMultiprocessor = 1024;
// Past this many pairs for each multiprocessor, sharing rotations beats the decode kernel.
constexpr uint64_t kMaxDecodePairsPerMultiprocessor = 12288;

// The size of the fewest equal parts of `count` that are each at most `limit`.
uint32_t even_part(uint32_t count, uint32_t limit) {
  return ceil_div(count, ceil_div(count, limit));
}

uint32_t round_up(uint32_t value, uint32_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct BlockBudget {
  uint32_t heads_per_thread;
  uint32_t preferred_threads;
  uint32_t max_threads;  // which only a large norm group may use
};

// The order of a norm's sum follows from the segments and from the rows of a group. A token's bits
// must not depend on the batch, so those two depend neither on the token count nor on the kernel.
class Planner {
 public:
  Planner(const core::Problem& problem, const AccessPattern& access, int width)
      : problem_(problem),
        plan_{.features = problem.features | access.features(width), .width = width} {
    cut_heads();
  }

  [[nodiscard]] bool spans_heads() const {
    return std::ranges::any_of(problem_.operands, [](const core::Operand& operand) {
      return operand.norm.over == NormOver::heads;
    });
  }
  [[nodiscard]] bool has_wide_window() const { return tiling_.window_segments > 1; }
  [[nodiscard]] uint32_t lanes() const { return tiling_.lanes; }

  [[nodiscard]] uint64_t fragments_of_a_token() const {
    uint64_t rows = 0;
    for (uint32_t index = 0; index < kOperandCount; ++index)
      rows += uint64_t{problem_.operands[index].heads} * segments_[index];
    return rows * tiling_.lanes;
  }

  // Sets block.y and grid.y.
  Plan& place_rows(const BlockBudget& budget, bool takes_several_tokens) {
    tiling_.heads_per_thread = budget.heads_per_thread;
    tiling_.steps = 1;
    core::require(fragments_of_a_token() <= INT32_MAX / 2,
                  "a token must have fewer than 2^30 pairs on a GPU");
    uint32_t largest_group = 1;
    for (uint32_t index = 0; index < kOperandCount; ++index) {
      const core::Operand& operand = problem_.operands[index];
      rows_[index] = ceil_div(operand.heads, budget.heads_per_thread) * segments_[index];
      const uint32_t group = operand.norm.over == NormOver::heads ? rows_[index] : segments_[index];
      tiling_.group_rows[index] =
          operand.norm.over == NormOver::nothing || operand.heads == 0 ? 0 : group;
      largest_group = std::max(largest_group, tiling_.group_rows[index]);
    }

    const uint32_t max_rows = budget.max_threads / block_.x;
    uint32_t preferred_rows =
        std::max(std::min(budget.preferred_threads, budget.max_threads) / block_.x, 1U);
    if (takes_several_tokens && core::is_head_major(problem_))
      preferred_rows = std::min(preferred_rows, kMaxHeadMajorRows);
    if (largest_group > max_rows) {
      block_.y = even_part(largest_group, max_rows);
      tiling_.steps = ceil_div(largest_group, block_.y);
      plan_.features |= kMultiPassNorm;
    } else if (all_rows() <= preferred_rows && largest_group > kMaxShuffledRows) {
      block_.y = all_rows();
      pads_groups_ = false;
    } else {
      block_.y = best_height(largest_group, preferred_rows, takes_several_tokens);
    }
    const uint32_t block_rows = block_.y * tiling_.steps;
    plan_.shape.grid.y = ceil_div(lay_out_operands(block_rows), block_rows);
    for (uint32_t index = 0; index < kOperandCount; ++index) {
      if (rows_per_head_[index] == 1) continue;
      tiling_.rows_per_head[index] = core::Divider::by(rows_per_head_[index]);
      plan_.features |= kSegments;
    }
    choose_sums(largest_group);
    return plan_;
  }

 private:
  void cut_heads() {
    const auto width = static_cast<uint32_t>(plan_.width);
    const bool has_norm = problem_.uses(kNorm);
    const uint32_t pairs = problem_.window.pairs;
    // With no window, a segment is a head, or an equal part of a large one.
    const uint32_t head_size = std::max(problem_.operands[core::kQ].head_size, 1U);
    const uint32_t wanted_pairs =
        pairs > 0 ? pairs : 8 * even_part(ceil_div(head_size, 16U), kDecodeMaxPairs / 8);
    const uint32_t fragments = wanted_pairs / width;
    tiling_.lanes = has_norm ? std::min(fragments, kWarp) : even_part(fragments, kMaxLanes);
    tiling_.segment_pairs = tiling_.lanes * width;
    tiling_.window_segments = ceil_div(pairs, tiling_.segment_pairs);
    block_.x = has_norm ? std::bit_ceil(tiling_.lanes) : tiling_.lanes;

    for (uint32_t index = 0; index < kOperandCount; ++index) {
      const core::Operand& operand = problem_.operands[index];
      const uint32_t others = tiling_.visited_unrotated[index] = operand.visited_unrotated();
      segments_[index] = (operand.window_width > 0 ? tiling_.window_segments : 0) +
                         ceil_div(others, 2 * tiling_.segment_pairs);
      const bool like_a_window =
          tiling_.window_segments == 1 && others == (index == core::kV ? 2 * pairs : 0);
      if (operand.heads > 0 && !like_a_window) plan_.features |= kSegments;
    }
  }

  [[nodiscard]] uint32_t all_rows() const {
    return rows_[core::kQ] + rows_[core::kK] + rows_[core::kV];
  }

  // Pads each norm group so that none crosses the edge of a block. Returns the number of rows.
  uint32_t lay_out_operands(uint32_t block_rows) {
    uint32_t next_row = 0;
    for (uint32_t index = 0; index < kOperandCount; ++index) {
      const uint32_t group = tiling_.group_rows[index];
      uint32_t padded = group > 0 && tiling_.steps > 1 ? block_rows : std::max(group, 1U);
      while (pads_groups_ && block_rows % padded != 0) ++padded;
      const bool spans_heads = problem_.operands[index].norm.over == NormOver::heads;
      rows_per_head_[index] = group > 0 && !spans_heads ? padded : std::max(segments_[index], 1U);
      tiling_.first_row[index] = next_row = pads_groups_ ? round_up(next_row, padded) : next_row;
      next_row += group == 0 ? rows_[index] : spans_heads ? padded : rows_[index] / group * padded;
    }
    return next_row;
  }

  // The multiple of `group` that leaves the fewest lanes idle.
  uint32_t best_height(uint32_t group, uint32_t preferred_rows, bool fills_warps) {
    const uint32_t rows = round_up(all_rows(), group);
    const uint32_t tallest = std::max(preferred_rows / group, 1U) * group;
    if (rows <= tallest) return rows;
    if (!fills_warps) return round_up(even_part(rows, tallest), group);
    const auto warps = [&](uint32_t height) {
      return ceil_div(lay_out_operands(height), height) * ceil_div(height * block_.x, kWarp);
    };
    const uint32_t shortest = std::max(ceil_div(kSmallestBlock, block_.x), ceil_div(tallest, 3U));
    uint32_t best = tallest;
    uint32_t fewest_warps = warps(tallest);
    for (uint32_t height = tallest - group; height >= shortest; height -= group) {
      if (const uint32_t count = warps(height); count < fewest_warps) {
        best = height;
        fewest_warps = count;
      }
    }
    return best;
  }

  void choose_sums(uint32_t group) {
    const bool by_shuffles = tiling_.steps == 1 && !spans_heads() && std::has_single_bit(group) &&
                             group <= kMaxShuffledRows && group * block_.x <= kWarp &&
                             std::ranges::all_of(tiling_.group_rows, [&](uint32_t rows) {
                               return rows == 0 || rows == group;
                             });
    tiling_.sum_lanes = by_shuffles ? group * block_.x : block_.x;
    if (!by_shuffles && problem_.uses(kNorm)) plan_.features |= kRowSums;
  }

  const core::Problem& problem_;
  Plan plan_;
  Tiling& tiling_ = plan_.tiling;
  Dim3& block_ = plan_.shape.block;
  uint32_t segments_[kOperandCount]{};
  uint32_t rows_[kOperandCount]{};
  uint32_t rows_per_head_[kOperandCount]{};
  bool pads_groups_ = true;  // needless if one block holds the token, and adds no rows by shuffles
};

// The rotations come first, as SharedRotations lays them out, and then a norm's row sums.
void place_shared_memory(const core::Problem& problem, uint32_t fragments, Plan& plan) {
  const Dim3 block = plan.shape.block;
  const uint32_t real_bytes = problem.dtype == ROPEKIT_FLOAT64 ? 8 : 4;
  plan.tiling.sums_offset = fragments * (plan.width * 4 * real_bytes + device::kMaxAccessBytes);
  const uint32_t sums =
      (plan.features & kRowSums) != 0
          ? block.z * row_sum_pitch(block.y) * row_sum_slots(plan.tiling.heads_per_thread)
          : 0;
  plan.shape.shared_bytes = plan.tiling.sums_offset + sums * real_bytes;
}

void place_tokens(uint32_t max_tokens, Plan& plan) {
  Dim3& block = plan.shape.block;
  block.z =
      std::clamp(kUsualBlock / (block.x * block.y), 1U, std::min(kMaxBlockTokens, max_tokens));
}

// For the kernels whose threads share a token's rotations. Sets all but grid.x.
Plan with_shared_rotations(const core::Problem& problem, Planner& planner, BlockBudget budget,
                           uint32_t max_tokens) {
  const bool own_rotations = problem.uses(kTablesPerHead) || planner.has_wide_window();
  if (own_rotations)
    budget = {problem.uses(kTablesPerHead) ? 1 : budget.heads_per_thread, budget.preferred_threads,
              kMaxOwnRotationThreads};
  Plan plan = planner.place_rows(budget, true);
  plan.features |= own_rotations ? kUnsharedRotations : 0;
  place_tokens(max_tokens, plan);
  const Dim3 block = plan.shape.block;
  place_shared_memory(problem, block.z * block.x * (own_rotations ? block.y : 1), plan);
  return plan;
}

// Folds grid.y into grid.x, unless that would pass CUDA's limit. See Tiling::row_blocks_along_x.
void move_rows_along_x(Plan& plan) {
  Dim3& grid = plan.shape.grid;
  if (uint64_t{grid.x} * grid.y > INT32_MAX) return;
  plan.tiling.row_blocks_along_x = core::Divider::by(grid.y);
  grid = {grid.x * grid.y};
}

Plan with_throughput_grid(const core::Problem& problem, Plan plan) {
  plan.shape.grid.x = ceil_div(problem.tokens.count, plan.shape.block.z);
  if (!core::is_head_major(problem) || plan.shape.grid.y > kMaxGridRows) move_rows_along_x(plan);
  return plan;
}

BlockBudget throughput_budget(const core::Problem& problem, const Planner& planner, int width,
                              const DeviceTraits& device) {
  // A thread adds up its heads first, so across heads their number must be the decode kernel's.
  if (planner.spans_heads()) return {kDecodeHeads, kLargestUsualBlock, kThroughputThreads};
  const bool fills_device =
      planner.fragments_of_a_token() >
      kThreadsToFillMultiprocessor * device.multiprocessors / problem.tokens.count;
  if (!fills_device) return {1, kUsualBlock, kThroughputThreads};
  // A window of 64 bytes or fewer fills no line of memory, so more threads do better than more
  // heads.
  const int64_t vec_bytes = width * core::element_bytes(problem.dtype);
  if (vec_bytes == device::kMaxAccessBytes && planner.lanes() <= 2 &&
      !problem.operands[core::kQ].visits_whole_head && !problem.uses(kSlots)) {
    return {1, kLargestUsualBlock, kThroughputThreads};
  }
  // Each block of a packed token searches cu_seqlens for itself.
  return {static_cast<uint32_t>(max_heads_per_thread(vec_bytes)),
          problem.uses(kCuSeqlens) ? kThroughputThreads : kLargestUsualBlock, kThroughputThreads};
}

}  // namespace

bool has_work(const core::Problem& problem) {
  return problem.tokens.count > 0 &&
         std::ranges::any_of(problem.operands, [](const core::Operand& operand) {
           return operand.heads > 0 && operand.window_width + operand.visited_unrotated() > 0;
         });
}

std::optional<Plan> plan_decode(const core::Problem& problem, const DeviceTraits& device) {
  const AccessPattern access(problem);
  if (access.width() < kDecodeWidth || !access.tables_allow(kDecodeWidth) ||
      problem.window.pairs > kDecodeMaxPairs)
    return {};
  Planner planner(problem, access, kDecodeWidth);
  // With Vecs as narrow as these, the throughput kernel may need several passes over the same
  // heads, and would give a misaligned copy of the call other bits.
  if (problem.uses(kTablesPerHead) && planner.spans_heads() && access.width() == kDecodeWidth)
    return {};
  const uint64_t max_fragments =
      kMaxDecodePairsPerMultiprocessor / kDecodeWidth * device.multiprocessors;
  if (planner.fragments_of_a_token() > max_fragments / problem.tokens.count) return {};

  // Where a head takes many steps, a second one would keep its thread too long.
  const bool one_head =
      problem.uses(kLayerNorm | kPartialNorm | kConvertsResult) && !planner.spans_heads();
  Plan& plan =
      planner.place_rows({one_head ? 1 : kDecodeHeads, kUsualBlock, kDecodeThreads}, false);
  plan.features |= one_head ? kOneHead : 0;
  place_shared_memory(problem, 0, plan);
  Dim3& grid = plan.shape.grid;
  grid.x = problem.tokens.inner.divisor;
  grid.z = problem.tokens.inner.quotient(problem.tokens.count);
  plan.features |= grid.z > 1 ? kOuterTokens : 0;
  return std::max(grid.y, grid.z) <= kMaxGridRows ? std::optional(plan) : std::nullopt;
}

std::optional<Plan> plan_tables_per_head(const core::Problem& problem) {
  if (!problem.uses(kTablesPerHead)) return {};
  const AccessPattern access(problem);
  if (!access.tables_allow(access.width())) return {};
  Planner planner(problem, access, access.width());
  // No more heads than the general kernel adds in one pass, so that both give the same bits.
  constexpr uint32_t kThreads = kMaxOwnRotationThreads / kDecodeHeads;
  Plan& plan = planner.place_rows({kDecodeHeads, kThreads, kThreads}, true);
  place_tokens(problem.tokens.count, plan);
  place_shared_memory(problem, 0, plan);
  return with_throughput_grid(problem, plan);
}

Plan plan_throughput(const core::Problem& problem, const DeviceTraits& device) {
  const AccessPattern access(problem);
  Planner planner(problem, access, access.width());
  const BlockBudget budget = throughput_budget(problem, planner, access.width(), device);
  return with_throughput_grid(
      problem, with_shared_rotations(problem, planner, budget, problem.tokens.count));
}

Plan plan_backward(const core::Problem& problem, const core::NormBackward& backward,
                   const DeviceTraits& device) {
  AccessPattern access(problem);
  for (const core::View& input : backward.inputs) access.add_data(input);
  Planner planner(problem, access, access.width());
  Plan plan = with_shared_rotations(problem, planner, {1, kLargestUsualBlock, kBackwardThreads},
                                    backward.workspace.rows);

  // The blocks are all resident at once. Each keeps its own rows of the workspace, and walks
  // through the tokens.
  auto& [grid, block, shared_bytes] = plan.shape;
  const uint32_t resident = device.multiprocessors * (kBackwardThreads * kBackwardBlocks /
                                                      round_up(block.x * block.y * block.z, kWarp));
  grid.x = std::clamp(resident / grid.y, 1U, backward.workspace.rows / block.z);
  if (grid.y > kMaxGridRows) move_rows_along_x(plan);
  return plan;
}

}  // namespace ropekit::gpu
