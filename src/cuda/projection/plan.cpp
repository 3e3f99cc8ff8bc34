#include "cuda/projection/plan.hpp"

#include <algorithm>
#include <cmath>

#include "core/tensors.hpp"
#include "ropekit/epilogue/arguments.hpp"

namespace ropekit::gpu {
namespace {

using core::ceil_div;
using core::Problem;

constexpr int64_t kTmaAlignment = 16;
constexpr int64_t kMaxTmaStride = int64_t{1} << 40;

// A time is the hidden size at which cuBLAS takes as long for a tile of 128 x 128. They are fitted
// on an H100 and an H200, so that a close call goes to two steps. The last one is an estimate.
constexpr double kSeparatePassTime = 450;  // the usual pass over a tile
constexpr double kSecondLaunchTime = 400;
constexpr double kEpilogueTime = 1100;
constexpr double kFurtherAxisTime = 500;  // each takes a pass of the rotation

// The main loop's usual time over cuBLAS's, whose tiles are larger.
constexpr double kSquareTileSlowdown = 1.05;
constexpr double kWideTileSlowdown = 1.18;

// At worst those are 1.17 and 1.28 on an H100. Past these hidden sizes, that was seen to outweigh
// the pass saved.
constexpr int64_t kMaxSquareTileHidden = 4096;
constexpr int64_t kMaxWideTileHidden = 2048;

bool are_aligned(int64_t bytes, const void* address, std::initializer_list<int64_t> strides) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0 &&
         std::ranges::all_of(strides, [&](int64_t stride) { return stride % bytes == 0; });
}

bool suits_tma(const core::View& matrix, int64_t row_stride, int64_t hidden) {
  const int64_t row_bytes = hidden * core::element_bytes(matrix.dtype);
  return matrix.channel == core::element_bytes(matrix.dtype) && row_stride >= row_bytes &&
         row_stride < kMaxTmaStride &&
         are_aligned(kTmaAlignment, matrix.data, {row_stride, row_bytes});
}

// The epilogue reads `count` consecutive values at once.
bool suits_epilogue(const core::SharedValues& values, int32_t dtype, int64_t count) {
  if (values.data == nullptr) return true;
  const int64_t bytes = core::element_bytes(values.dtype);
  return (values.dtype == dtype || values.dtype == ROPEKIT_FLOAT32) &&
         (count == 1 || values.channel == bytes) && values.head >= 0 && values.head <= INT32_MAX &&
         are_aligned(count * bytes, values.data, {values.head});
}

bool suits_epilogue(const core::Output& output, int32_t dtype) {
  const core::View& rows = output.rows;
  if (rows.dtype == ROPEKIT_NO_DTYPE) return true;
  const int64_t bytes = core::element_bytes(rows.dtype);
  return (rows.dtype == dtype || bytes == 1) && rows.channel == bytes &&
         are_aligned(8 * bytes, rows.data, {rows.outer, rows.inner, rows.head}) &&
         suits_epilogue(output.scales, dtype, 1);
}

const char* unfused_stage(const Problem& problem) {
  const core::Operand& q = problem.operands[core::kQ];
  if (q.head_size != 64 && q.head_size != 128 && q.head_size != 256)
    return "the head size is not 64, 128 or 256";
  if (!epilogue::allows_window(q.head_size, q.window_start, q.window_width))
    return "the window does not start and end on a quarter of the head";
  if (problem.uses(kReadsInterleaved) != problem.uses(kWritesInterleaved))
    return "the pairing is interleaved_to_half";
  if (problem.uses(kBlocks) && !problem.uses(kReadsInterleaved))
    return "the window has several blocks";
  if (problem.uses(kFractional)) return "the positions are not integers";
  if (problem.uses(kNormAfter)) return "the norm follows the rotation";
  if (problem.uses(kRoundBeforeWeight | kRoundBetween)) return "the norm rounds between its steps";
  if (problem.uses(kNormOptions &
                   ~(kLayerNorm | kWeightPerHead | kPartialNorm | kNoWeight | kBias)))
    return "the epilogue lacks one of the norm's options";
  for (const core::Operand& operand : problem.operands) {
    const core::Norm& norm = operand.norm;
    if (norm.over != core::NormOver::nothing && norm.over != core::NormOver::head)
      return "the norm is not over each head";
    if (!suits_epilogue(norm.weight, problem.dtype, 2) ||
        !suits_epilogue(norm.bias, problem.dtype, 2))
      return "a norm's weight or bias is not dense and aligned, in the type of x or float32";
    for (const core::Output& output : operand.outputs) {
      if (!suits_epilogue(output, problem.dtype))
        return "a result or a cache does not have dense heads aligned to 8 elements, in the type "
               "of x or FP8; or its scales are not in the type of x or float32";
    }
  }
  return nullptr;
}

bool is_wide(const Tile& tile) { return tile.columns > tile.rows; }

// An epilogue hides behind a main loop that is at least as long, and the last one behind nothing.
double time_of(const ProjectionPlan& plan, const Problem& problem, double hidden) {
  const int32_t axes = problem.uses(kAxes) ? problem.positions.axis_count : 1;
  const double epilogue = kEpilogueTime + (axes - 1) * kFurtherAxisTime;
  const double main_loop = hidden * (is_wide(plan.tile) ? kWideTileSlowdown : kSquareTileSlowdown);
  return ceil_div(plan.order.count, plan.clusters) * std::max(main_loop, epilogue) + epilogue;
}

// In tiles of 128 x 128.
double area_of(const Problem& problem) {
  return static_cast<double>(problem.tokens.count) * channels_of(problem) / (128 * 128);
}

}  // namespace

TileOrder TileOrder::of(uint32_t rows, uint32_t columns, uint32_t band_width) {
  const uint32_t last_band = (columns - 1) / band_width;
  return {rows * columns, last_band, core::Divider::by(int64_t{rows} * band_width),
          core::Divider::by(band_width), core::Divider::by(columns - last_band * band_width)};
}

uint32_t channels_of(const Problem& problem) {
  uint32_t channels = 0;
  for (const core::Operand& operand : problem.operands)
    channels += operand.heads * operand.head_size;
  return channels;
}

const char* unfused_form(const Problem& problem, const core::Projection& projection) {
  if (core::element_bytes(problem.dtype) != 2) return "x is not bfloat16 or float16";
  if (const char* reason = unfused_stage(problem)) return reason;
  if (problem.tokens.count < 2 || projection.hidden == 0) return "x is too small";
  if (projection.hidden > INT32_MAX / 2 || problem.tokens.count > INT32_MAX / 2 ||
      area_of(problem) > INT32_MAX / 2)
    return "x is too large";
  const core::View& x = projection.x;
  const uint32_t inner = problem.tokens.inner.divisor;
  if ((inner < problem.tokens.count && x.outer != x.inner * inner) ||
      !suits_tma(x, x.inner, projection.hidden))
    return "the tokens of x are not dense, evenly spaced and aligned to 16 bytes";
  if (!suits_tma(projection.weight, projection.weight.outer, projection.hidden))
    return "the rows of weight are not dense and aligned to 16 bytes";
  if (!suits_epilogue(projection.bias, problem.dtype, 2)) return "bias is not dense and aligned";
  return nullptr;
}

ProjectionPlan plan_projection(const Problem& problem, const DeviceTraits& device) {
  const Tile tile = tile_for(problem.operands[core::kQ].head_size);
  const uint32_t height = tile.rows * tile.cluster_rows;
  const uint32_t width = tile.columns * tile.cluster_columns;
  const uint32_t rows = ceil_div(problem.tokens.count, height);
  const uint32_t columns = ceil_div(channels_of(problem), width);
  const uint32_t resident = std::max(device.multiprocessors / 2, 1);
  // Half the side of a square was faster than the whole for short prompts, and no slower for long.
  const double band_width = std::sqrt(static_cast<double>(resident) * height / width) / 2;
  const auto bands = static_cast<uint32_t>(std::max(std::round(columns / band_width), 1.0));
  return {tile, TileOrder::of(rows, columns, ceil_div(columns, bands)),
          std::min(resident, rows * columns)};
}

// The matrix product of the two steps is taken to keep every multiprocessor busy, since a BLAS has
// many more tiles to choose from.
bool beats_two_steps(const ProjectionPlan& plan, const Problem& problem,
                     const core::Projection& projection, const DeviceTraits& device) {
  const auto hidden = static_cast<double>(projection.hidden);
  const double waves = area_of(problem) / device.multiprocessors;
  return problem.tokens.count >= core::kMinFusedTokens &&
         projection.hidden <= (is_wide(plan.tile) ? kMaxWideTileHidden : kMaxSquareTileHidden) &&
         time_of(plan, problem, hidden) <= waves * (hidden + kSeparatePassTime) + kSecondLaunchTime;
}

}  // namespace ropekit::gpu
