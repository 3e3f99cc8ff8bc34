#include "cuda/plan.hpp"

#include <algorithm>
#include <bit>

#include "core/tensors.hpp"
#include "cuda/packet.hpp"

namespace ropekit::cuda {
namespace {

using core::ceil_div;

constexpr uint32_t kMostUnits = 64;         // along x
constexpr uint32_t kMostTokens = 64;        // CUDA's limit along z
constexpr uint32_t kMostHeadMajorRows = 4;  // so that a block reads several tokens of each head

// Small blocks keep a multiprocessor's phases apart: some load while others compute.
constexpr uint32_t kSmallestBlock = 64;
constexpr uint32_t kUsualBlock = 128;
constexpr uint32_t kLargestUsualBlock = 160;
constexpr uint64_t kThreadsToFillMultiprocessor = 1024;

// Finds the widest packet that every tensor of a call allows.
class WidthFinder {
 public:
  explicit WidthFinder(int32_t dtype)
      : element_bytes_(core::element_bytes(dtype)), lengths_(kWidestAccess / element_bytes_) {}

  void must_divide(int64_t elements) { lengths_ |= static_cast<uint64_t>(elements); }

  void must_suit(const core::Heads& tensor, int32_t dtype) {
    if (tensor.data == nullptr) return;
    // No access is wider than kWidestAccess, so that much alignment suits any packet.
    const int64_t bytes = core::element_bytes(dtype);
    const int64_t elements_per_access = kWidestAccess / bytes;
    const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data)) / bytes;
    must_divide((address | tensor.token.outer | tensor.token.inner | tensor.head) &
                (elements_per_access - 1));
    if (tensor.channel != 1) must_divide(1);
  }

  // Packets of 16 bytes, of one element, and of four 16-bit elements are compiled.
  [[nodiscard]] int width() const {
    const auto width = static_cast<int>(lengths_ & -lengths_);
    return width * element_bytes_ == kWidestAccess || width == 4 ? width : 1;
  }

 private:
  int64_t element_bytes_;
  uint64_t lengths_;  // the bitwise or of all that the width must divide
};

bool across_heads(const core::Job& job) {
  return job.stages.norms[core::kQ].across_heads || job.stages.norms[core::kK].across_heads;
}

WidthFinder widths_of(const core::Job& job) {
  const core::Problem& problem = job.problem;
  const core::Window& window = problem.window;
  WidthFinder finder(problem.dtype);
  const bool interleaved = window.reads_adjacent && window.writes_adjacent;
  finder.must_divide(interleaved ? window.pairs : window.block_pairs.divisor);
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    const core::Operand& operand = problem.operands[index];
    if (operand.heads == 0) continue;
    finder.must_divide(operand.window_start | (operand.visits_whole_head ? operand.head_size : 0));
    finder.must_suit(operand.in, problem.dtype);
    finder.must_suit(operand.out, problem.dtype);
    if (!problem.fused) continue;
    const core::Norm& norm = job.stages.norms[index];
    finder.must_suit({const_cast<void*>(norm.weight), {}, norm.head, norm.channel}, norm.dtype);
    finder.must_suit(job.stages.caches[index].rows, job.stages.caches[index].dtype);
  }
  return finder;
}

// A norm's sums are shuffled along x, within a warp.
uint32_t most_units(const Tiling& tiling) { return tiling.has_norm ? kWarp : kMostUnits; }

struct UnitCounts {
  uint32_t usual;  // in a head of the operand with the most heads
  uint32_t most;
};

UnitCounts cut_heads(const core::Problem& problem, uint32_t width, Tiling& tiling) {
  const core::Window& window = problem.window;
  tiling.turning_units = window.pairs / width;
  tiling.block_units = core::Divider::by(window.block_pairs.divisor / width);
  tiling.regular = tiling.turning_units <= most_units(tiling);

  UnitCounts counts{1, 1};
  uint32_t most_heads = 0;
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    const core::Operand& operand = problem.operands[index];
    if (operand.heads == 0) continue;
    const uint32_t others =
        operand.visits_whole_head ? (operand.head_size - operand.window_width) / width : 0;
    tiling.other_packets[index] = others;
    tiling.regular &= others == (index == core::kV ? 2 * tiling.turning_units : 0);
    const uint32_t units =
        (operand.window_width > 0 ? tiling.turning_units : 0) + ceil_div(others, 2U);
    counts.most = std::max(counts.most, units);
    if (operand.heads > most_heads) counts.usual = std::max(units, 1U);
    most_heads = std::max(most_heads, operand.heads);
  }
  return counts;
}

struct BlockBudget {
  uint32_t heads_per_thread;
  uint32_t most_threads;
};

// The number of rows in a block that leaves the fewest lanes of its warps idle.
uint32_t fullest_height(uint32_t rows, uint32_t most_rows, uint32_t units) {
  if (rows <= most_rows) return rows;
  const auto warps = [&](uint32_t height) {
    return ceil_div(rows, height) * ceil_div(height * units, kWarp);
  };
  uint32_t best = most_rows;
  const uint32_t fewest_rows = std::max(ceil_div(kSmallestBlock, units), ceil_div(most_rows, 3U));
  for (uint32_t height = most_rows; height >= fewest_rows; --height) {
    if (warps(height) < warps(best)) best = height;
  }
  return best;
}

void place_rows(const core::Job& job, uint32_t most_rows, Plan& plan) {
  Tiling& tiling = plan.tiling;
  const auto rows_of = [&](uint32_t index) {
    return ceil_div(job.problem.operands[index].heads, tiling.heads_per_thread);
  };
  uint32_t rows = 0;
  uint32_t largest = 0;
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    rows += rows_of(index);
    largest = std::max(largest, rows_of(index));
  }
  uint32_t& height = tiling.block_rows;
  height = tiling.sums_across_heads ? even_part(largest, most_rows)
                                    : fullest_height(rows, most_rows, plan.shape.block.x);
  tiling.row_steps = tiling.sums_across_heads ? ceil_div(largest, height) : 1;

  // A sum across heads needs each operand in blocks of its own.
  const uint32_t block_rows = height * tiling.row_steps;
  uint32_t next_row = 0;
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    tiling.first_row[index] = next_row;
    next_row += tiling.sums_across_heads && rows_of(index) > 0 ? block_rows : rows_of(index);
  }
  plan.shape.block.y = height;
  plan.shape.grid.y = ceil_div(next_row, block_rows);
}

// Each unit of each token has its pairs' 2x2 matrices and a fate. Each row has up to two sums.
void place_shared_memory(const core::Job& job, Plan& plan) {
  const Dim3 block = plan.shape.block;
  const uint32_t real_bytes = job.problem.dtype == ROPEKIT_FLOAT64 ? 8 : 4;
  Tiling& tiling = plan.tiling;
  tiling.sums_at = block.z * block.x * (plan.width * 4 * real_bytes + kWidestAccess);
  plan.shape.shared_bytes =
      tiling.sums_at + (tiling.sums_across_heads ? block.z * block.y * 2 * real_bytes : 0);
}

template <class ChooseBudget>
Plan make_plan(const core::Job& job, int width, const ChooseBudget& choose_budget) {
  const core::Problem& problem = job.problem;
  const core::Norm* norms = job.stages.norms;
  const bool has_norm = norms[core::kQ].weight != nullptr || norms[core::kK].weight != nullptr;
  Plan plan{.width = width};
  Tiling& tiling = plan.tiling;
  tiling.has_norm = has_norm;
  tiling.sums_across_heads = across_heads(job);
  tiling.coarse_turns = has_only_short_results(job);
  const UnitCounts units = cut_heads(problem, width, tiling);
  const BlockBudget budget = choose_budget(units);
  tiling.heads_per_thread = budget.heads_per_thread;

  auto& [grid, block, shared_bytes] = plan.shape;
  block.x = even_part(units.usual, most_units(tiling));
  if (has_norm) block.x = std::bit_ceil(block.x);
  const uint32_t unit_blocks = ceil_div(units.most, block.x);
  tiling.unit_steps = has_norm ? unit_blocks : 1;
  grid.z = has_norm ? 1 : unit_blocks;

  uint32_t most_rows = std::max(budget.most_threads / block.x, 1U);
  if (core::is_head_major(problem) && !tiling.sums_across_heads) {
    most_rows = std::min(most_rows, kMostHeadMajorRows);
  }
  place_rows(job, most_rows, plan);

  block.z = std::clamp(kUsualBlock / (block.x * block.y), 1U,
                       std::min(kMostTokens, problem.tokens.count));
  grid.x = ceil_div(problem.tokens.count, block.z);
  return plan;
}

}  // namespace

int packet_width(const core::Job& job) { return widths_of(job).width(); }

bool has_only_short_results(const core::Job& job) {
  const auto is_short = [](int32_t dtype) { return core::element_bytes(dtype) <= 2; };
  return is_short(job.problem.dtype) &&
         std::ranges::all_of(job.stages.caches, [&](const core::Cache& cache) {
           return cache.rows.data == nullptr || is_short(cache.dtype);
         });
}

uint64_t heads_of_a_token(const core::Problem& problem) {
  uint64_t heads = 0;
  for (const core::Operand& operand : problem.operands) heads += operand.heads;
  return heads;
}

Plan plan_rotation(const core::Job& job, const DeviceTraits& device) {
  const core::Problem& problem = job.problem;
  const int width = packet_width(job);
  Plan plan = make_plan(job, width, [&](const UnitCounts& units) {
    const uint64_t heads = heads_of_a_token(problem);
    const bool fills_device =
        heads * units.usual >
        kThreadsToFillMultiprocessor * device.multiprocessors / problem.tokens.count;
    // The order of a sum across heads follows from the rows, so there those must not depend on the
    // token count.
    if (!fills_device && !across_heads(job)) return BlockBudget{1, kUsualBlock};
    // A window of 64 bytes or fewer fills no line of memory, so more threads do better than more
    // heads.
    const int64_t packet_bytes = width * core::element_bytes(problem.dtype);
    if (packet_bytes == kWidestAccess && units.usual <= 2 && !problem.fused) {
      return BlockBudget{1, kLargestUsualBlock};
    }
    // Each block of a packed token searches cu_seqlens for itself.
    const bool prefers_one_block =
        across_heads(job) || problem.positions.boundaries.data != nullptr;
    return BlockBudget{static_cast<uint32_t>(heads_per_thread(packet_bytes)),
                       prefers_one_block ? kForwardThreads : kLargestUsualBlock};
  });
  place_shared_memory(job, plan);

  Dim3& grid = plan.shape.grid;
  if (!core::is_head_major(problem) && uint64_t{grid.x} * grid.y <= INT32_MAX) {
    plan.tiling.row_blocks_along_x = core::Divider::by(grid.y);
    grid = {grid.x * grid.y, 1, grid.z};
  }
  return plan;
}

Plan plan_norm_backward(const core::Job& job, const core::NormBackward& backward,
                        const DeviceTraits& device) {
  WidthFinder finder = widths_of(job);
  for (const auto& operand : backward.operands) finder.must_suit(operand.input, job.problem.dtype);
  Plan plan = make_plan(job, finder.width(), [&](const UnitCounts&) {
    return BlockBudget{1, across_heads(job) ? kBackwardThreads : kLargestUsualBlock};
  });

  // The blocks are all resident at once. Each keeps its own rows of the workspace, and walks
  // through the tokens.
  auto& [grid, block, shared_bytes] = plan.shape;
  block.z = std::min(block.z, backward.workspace_rows);
  place_shared_memory(job, plan);
  const uint32_t warp_threads = ceil_div(block.x * block.y * block.z, kWarp) * kWarp;
  const uint32_t resident =
      device.multiprocessors * (kBackwardThreads * kBackwardBlocks / warp_threads);
  grid.x = std::clamp(resident / grid.y, 1U, backward.workspace_rows / block.z);
  return plan;
}

}  // namespace ropekit::cuda
