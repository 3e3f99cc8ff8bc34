// Validates positions, offsets and cu_seqlens.
#include <algorithm>

#include "core/error.hpp"
#include "core/job_builder.hpp"

namespace ropekit::core {
namespace {

void add_cu_seqlens(JobBuilder& builder, const ropekit_tensor& cu_seqlens) {
  builder.accesses.reads(cu_seqlens, "cu_seqlens", kIndexTypes);
  require(builder.layout.packed(), "cu_seqlens needs layout thd or htd, but the layout is ",
          builder.layout.name());
  require(cu_seqlens.ndim == 1 && cu_seqlens.shape[0] >= 1 && cu_seqlens.shape[0] <= kMaxTokens,
          "cu_seqlens must have shape [batch + 1], but has ", shape_of(cu_seqlens));
  Positions& positions = builder.problem.positions;
  positions.cu_seqlens = view_of(cu_seqlens, 0);
  positions.sequence_count = static_cast<uint32_t>(cu_seqlens.shape[0] - 1);
  builder.set(kCuSeqlens);
}

void add_given(JobBuilder& builder, const ropekit_tensor& tensor, int axis_count,
               const TypeSet& types) {
  builder.accesses.reads(tensor, "positions", types);
  const Layout& layout = builder.layout;
  View& view = builder.problem.positions.given;
  const bool shared_by_batch =
      axis_count == 0 && tensor.ndim == 1 && tensor.shape[0] == layout.length();
  view = shared_by_batch ? layout.ordered_view(tensor, -1, 0)
                         : layout.per_token(tensor, "positions", Layout::Broadcast::batch,
                                            axis_count > 0 ? 1 : 0);
  if (axis_count > 0) {
    require(tensor.shape[0] == axis_count || tensor.shape[0] == 1,
            "positions must start with a dimension for the ", axis_count,
            " axes (or of size 1), but has shape ", shape_of(tensor));
    view.head = byte_stride_of(tensor, 0);
  }
  builder.set(kPositions);
  builder.set(kAxes, view.head != 0);
  builder.set(kFractional, tensor.dtype == ROPEKIT_FLOAT32 || tensor.dtype == ROPEKIT_FLOAT64);
}

void add_offsets(JobBuilder& builder, const ropekit_tensor& offsets) {
  builder.accesses.reads(offsets, "offsets", kIndexTypes);
  builder.set(kOffsets);
  Positions& positions = builder.problem.positions;
  if (builder.problem.uses(kPositions)) {
    positions.offsets =
        builder.layout.per_token(offsets, "offsets beside positions", Layout::Broadcast::any);
    return;
  }
  require(offsets.ndim == 1 && offsets.shape[0] == positions.sequence_count,
          "offsets without positions must have one value per sequence, [", positions.sequence_count,
          "], but has shape ", shape_of(offsets));
  positions.offsets = view_of(offsets, 0);
}

}  // namespace

void add_positions(JobBuilder& builder, const ropekit_call& call, int axis_count,
                   const TypeSet& types) {
  Positions& positions = builder.problem.positions;
  require(call.offset >= -kMaxOffset && call.offset <= kMaxOffset,
          "offsets must lie within +-2^61, but got ", call.offset);
  positions.offset = call.offset;
  positions.axis_count = axis_count > 0 ? axis_count : 1;
  positions.sequence_count = static_cast<uint32_t>(builder.layout.batch());
  builder.set(kTokensEndEarly, (call.flags & ROPEKIT_TOKENS_END_AT_CU_SEQLENS) != 0);
  require(given(call.cu_seqlens) || !builder.problem.uses(kTokensEndEarly),
          "ROPEKIT_TOKENS_END_AT_CU_SEQLENS needs cu_seqlens, which was not given");

  if (given(call.cu_seqlens)) add_cu_seqlens(builder, call.cu_seqlens);
  if (given(call.positions)) add_given(builder, call.positions, axis_count, types);
  if (given(call.offsets)) add_offsets(builder, call.offsets);
}

void check_implied_positions(const JobBuilder& builder) {
  const Problem& problem = builder.problem;
  // The position of a padding token is never an error, and only the slots say which those are.
  if (!problem.uses(kTables | kMaxLength) ||
      problem.uses(kPositions | kOffsets | kCuSeqlens | kSlots) || problem.tokens.count == 0)
    return;
  const auto length = static_cast<uint32_t>(builder.layout.length());
  const uint32_t end_of_first_row = std::min(problem.positions.grid_width.divisor, length) - 1;
  for (const uint32_t index : {0U, length - 1, end_of_first_row}) {
    lookup(problem).locate(problem.tokens.batch_is_inner ? Token{index, 0} : Token{0, index},
                           raise);
  }
}

}  // namespace ropekit::core
