// Validates positions, offsets and cu_seqlens.
#include "core/draft.hpp"
#include "core/error.hpp"
#include "core/positions.hpp"

namespace ropekit::core {
namespace {

Indices per_sequence(const ropekit_tensor& tensor) {
  return {tensor.data, {stride_of(tensor, 0), 0}, tensor.dtype};
}

void add_boundaries(Draft& draft, const ropekit_tensor& cu_seqlens) {
  draft.accesses.reads(cu_seqlens, "cu_seqlens", kIndexTypes);
  require(draft.layout.packed(), "cu_seqlens needs layout thd or htd, but the layout is ",
          draft.layout.name());
  require(cu_seqlens.ndim == 1 && cu_seqlens.shape[0] >= 1 && cu_seqlens.shape[0] <= kMaxTokens,
          "cu_seqlens must have shape [batch + 1], but has ", shape_of(cu_seqlens));
  Positions& positions = draft.job.problem.positions;
  positions.boundaries = per_sequence(cu_seqlens);
  positions.sequence_count = static_cast<uint32_t>(cu_seqlens.shape[0] - 1);
}

void add_given(Draft& draft, const ropekit_tensor& tensor, int axis_count, const TypeSet& types) {
  draft.accesses.reads(tensor, "positions", types);
  const Layout& layout = draft.layout;
  Positions& positions = draft.job.problem.positions;
  const bool shared_by_batch =
      axis_count == 0 && tensor.ndim == 1 && tensor.shape[0] == layout.length();
  const TokenStrides strides =
      shared_by_batch
          ? layout.ordered(0, stride_of(tensor, 0))
          : layout.per_token(tensor, "positions", Layout::Broadcast::batch, axis_count > 0 ? 1 : 0);
  if (axis_count > 0) {
    require(tensor.shape[0] == axis_count || tensor.shape[0] == 1,
            "positions must start with a dimension for the ", axis_count,
            " axes (or of size 1), but has shape ", shape_of(tensor));
    positions.axis_stride = stride_of(tensor, 0);
  }
  positions.given = {tensor.data, strides, tensor.dtype};
  positions.fractional = tensor.dtype == ROPEKIT_FLOAT32 || tensor.dtype == ROPEKIT_FLOAT64;
}

void add_offsets(Draft& draft, const ropekit_tensor& offsets, bool per_token) {
  draft.accesses.reads(offsets, "offsets", kIndexTypes);
  Positions& positions = draft.job.problem.positions;
  if (per_token) {
    positions.offsets = {
        offsets.data,
        draft.layout.per_token(offsets, "offsets beside positions", Layout::Broadcast::any),
        offsets.dtype};
    return;
  }
  require(offsets.ndim == 1 && offsets.shape[0] == positions.sequence_count,
          "offsets without positions must have one value per sequence, [", positions.sequence_count,
          "], but has shape ", shape_of(offsets));
  positions.offsets = per_sequence(offsets);
}

}  // namespace

void add_positions(Draft& draft, const ropekit_call& call, int axis_count, const TypeSet& types) {
  Positions& positions = draft.job.problem.positions;
  require(call.offset >= -kMaxOffset && call.offset <= kMaxOffset,
          "offsets must lie within +-2^61, but got ", call.offset);
  positions.offset = call.offset;
  positions.axis_count = axis_count > 0 ? axis_count : 1;
  positions.sequence_count = static_cast<uint32_t>(draft.layout.batch());
  positions.tokens_end_early = (call.flags & ROPEKIT_TOKENS_END_AT_CU_SEQLENS) != 0;
  require(given(call.cu_seqlens) || !positions.tokens_end_early,
          "ROPEKIT_TOKENS_END_AT_CU_SEQLENS needs cu_seqlens, which was not given");

  if (given(call.cu_seqlens)) add_boundaries(draft, call.cu_seqlens);
  if (given(call.positions)) add_given(draft, call.positions, axis_count, types);
  if (given(call.offsets)) add_offsets(draft, call.offsets, given(call.positions));
  positions.plain = !given(call.cu_seqlens) && !given(call.offsets) && !positions.fractional;
}

}  // namespace ropekit::core
