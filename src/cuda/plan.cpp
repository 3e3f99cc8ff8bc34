#include "cuda/plan.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/tensors.hpp"
#include "cuda/packet.hpp"

namespace ropekit::cuda {
namespace {

using core::ceil_div;

uint32_t knob(const char* name, uint32_t fallback) {  // KNOB
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : fallback;
}

constexpr uint32_t kMostUnits = 64;   // along x
constexpr uint32_t kMostTokens = 64;  // CUDA's limit along z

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

struct UnitCounts {
  uint32_t usual;  // in a head of the operand with the most heads
  uint32_t most;
};

UnitCounts cut_heads(const core::Problem& problem, uint32_t width, Tiling& tiling) {
  const core::Window& window = problem.window;
  tiling.turning_units = window.pairs / width;
  tiling.block_units = core::Divider::by(window.block_pairs.divisor / width);
  tiling.regular = tiling.turning_units <= kMostUnits;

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

// The size of the fewest equal parts of `count` that are each at most `limit`.
uint32_t even_part(uint32_t count, uint32_t limit) {
  return ceil_div(count, ceil_div(count, limit));
}

struct BlockBudget {
  uint32_t heads_per_thread;
  uint32_t wanted_threads;  // a block takes more tokens until it has about this many
  uint32_t most_threads;
  uint32_t sums_per_head;
  bool has_finders = false;
};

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
  height = even_part(tiling.sums_across_heads ? largest : rows, most_rows);
  tiling.row_steps = tiling.sums_across_heads ? ceil_div(largest, height) : 1;

  // A sum across heads needs each operand in blocks of its own.
  const uint32_t block_rows = height * tiling.row_steps;
  uint32_t next_row = 0;
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    tiling.first_row[index] = next_row;
    next_row += tiling.sums_across_heads && rows_of(index) > 0 ? block_rows : rows_of(index);
  }
  plan.shape.block.y = tiling.finder_rows + height;
  plan.shape.grid.y = ceil_div(next_row, block_rows);
}

void place_shared_memory(const core::Job& job, uint32_t sums_per_head, Plan& plan) {
  const Dim3 block = plan.shape.block;
  const uint32_t real_bytes = job.problem.dtype == ROPEKIT_FLOAT64 ? 8 : 4;
  const uint32_t sum_bytes = sums_per_head * real_bytes * block.y * block.z;
  Tiling& tiling = plan.tiling;
  tiling.sums_at = block.z * block.x * (plan.width * 4 * real_bytes + kWidestAccess);
  tiling.row_sums_at = tiling.sums_at + tiling.heads_per_thread * block.x * sum_bytes;
  plan.shape.shared_bytes = tiling.row_sums_at + sum_bytes;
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
  const UnitCounts units = cut_heads(problem, width, tiling);
  const BlockBudget budget = choose_budget(units);
  tiling.heads_per_thread = budget.heads_per_thread;

  // The order of a norm's sum follows from x and y, so neither may depend on the token count then.
  auto& [grid, block, shared_bytes] = plan.shape;
  block.x = even_part(units.usual, kMostUnits);
  const uint32_t unit_blocks = ceil_div(units.most, block.x);
  tiling.unit_steps = has_norm ? unit_blocks : 1;
  grid.z = has_norm ? 1 : unit_blocks;

  const bool finders_fit = 2 * width * block.x <= kForwardThreads && tiling.unit_steps == 1;
  tiling.finder_rows = budget.has_finders && finders_fit ? width : 0;
  uint32_t most_rows =
      std::clamp(budget.most_threads / block.x, 1U,
                 std::max(budget.most_threads, kForwardThreads) / block.x - tiling.finder_rows);
  if (core::is_head_major(problem) && !tiling.sums_across_heads) {
    most_rows = std::min(most_rows, knob("K_HMROWS", 8));
  }
  place_rows(job, most_rows, plan);

  block.z = std::clamp(budget.wanted_threads / (block.x * block.y), 1U,
                       std::min(kMostTokens, problem.tokens.count));
  grid.x = ceil_div(problem.tokens.count, block.z);
  place_shared_memory(job, has_norm ? budget.sums_per_head : 0, plan);
  return plan;
}

}  // namespace

Plan plan_rotation(const core::Job& job, const DeviceTraits& device) {
  const core::Problem& problem = job.problem;
  const int width = widths_of(job).width();
  return make_plan(job, width, [&](const UnitCounts& units) {
    uint64_t heads = 0;
    for (const core::Operand& operand : problem.operands) heads += operand.heads;
    const uint64_t threads = heads * units.usual * problem.tokens.count;
    const auto most_heads = static_cast<uint32_t>(
        most_heads_per_thread(width * core::element_bytes(problem.dtype), problem.fused));
    // A call that cannot fill the GPU is bound by latency, so it is spread as thinly as possible.
    const bool small = threads <= uint64_t{knob("K_SMALL", 1024)} * device.multiprocessors;
    if (small && !across_heads(job) && heads <= 4096) {
      return BlockBudget{std::min(knob("K_SH", 1), most_heads), knob("K_SWANT", 128),
                         knob("K_SMOST", 128), 1, knob("K_FIND", 1) != 0};
    }
    return BlockBudget{
        std::min(knob("K_H", width * core::element_bytes(problem.dtype) >= 16 ? 2 : 4), most_heads),
        knob("K_WANT", 256), knob("K_MOST", kForwardThreads), 1};
  });
}

Plan plan_norm_backward(const core::Job& job, const core::NormBackward& backward,
                        const DeviceTraits& device) {
  WidthFinder finder = widths_of(job);
  for (const auto& operand : backward.operands) finder.must_suit(operand.input, job.problem.dtype);
  Plan plan = make_plan(job, finder.width(), [&](const UnitCounts&) {
    return BlockBudget{1, knob("K_BWANT", 192),
                       across_heads(job) ? kBackwardThreads : knob("K_BMOST", 192), 2};
  });

  // The blocks are all resident at once. Each keeps its own rows of the workspace, and walks
  // through the tokens.
  auto& [grid, block, shared_bytes] = plan.shape;
  block.z = std::min(block.z, backward.workspace_rows);
  const uint32_t warp_threads = ceil_div(block.x * block.y * block.z, 32U) * 32;
  const uint32_t resident =
      device.multiprocessors * (kBackwardThreads * kBackwardBlocks / warp_threads);
  grid.x = std::clamp(resident / grid.y, 1U, backward.workspace_rows / block.z);
  return plan;
}

}  // namespace ropekit::cuda
