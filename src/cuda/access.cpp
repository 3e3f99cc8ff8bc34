#include "cuda/access.hpp"

#include <algorithm>
#include <bit>

#include "core/tensors.hpp"

namespace ropekit::gpu {

using core::element_bytes;
using device::kMaxAccessBytes;

AccessPattern::AccessPattern(const core::Problem& problem) : problem_(problem) {
  const bool interleaved =
      problem.uses(core::kReadsInterleaved) && problem.uses(core::kWritesInterleaved);
  if (problem.window.pairs > 0)
    must_divide(interleaved ? problem.window.pairs : problem.window.block_pairs.divisor);
  for (const core::Operand& operand : problem.operands) {
    if (operand.heads == 0) continue;
    must_divide(operand.window_start | (operand.visits_whole_head ? operand.head_size : 0));
    add_data(operand.in);
    for (const core::Output& output : operand.outputs) {
      if (output.rows.data == nullptr) continue;
      add_data(output.rows);
      generic_unless(output.rows.dtype == problem.dtype || element_bytes(output.rows.dtype) == 1);
      generic_unless(output.scales.data == nullptr || is_own_or_float32(output.scales.dtype));
      generic_unless(static_cast<uint64_t>(output.scales.head) <= UINT32_MAX / core::kMaxHeads);
    }
    add_parameter(operand.norm.weight);
    add_parameter(operand.norm.bias);
  }

  const core::Positions& positions = problem.positions;
  for (const core::View* view :
       {&positions.given, &positions.offsets, &positions.cu_seqlens, &problem.slots.given})
    add_strides(*view);
  if (!problem.uses(core::kTables)) return;
  const auto& [cos, sin, rows] = problem.tables[0];
  generic_unless(is_own_or_float32(cos.dtype) && rows <= UINT32_MAX);
  add_strides(cos);
  add_strides(sin);
  // One stride between columns goes into the steps of TableColumns.
  generic_unless(cos.channel == sin.channel &&
                 static_cast<uint64_t>(cos.channel) <= UINT32_MAX / (2 * core::kMaxPairs) &&
                 problem.window.pairs <= core::kMaxPairs);
}

void AccessPattern::add_data(const core::View& view) {
  if (view.data == nullptr) return;
  add_strides(view);
  must_align(view.data, view.dtype, view.outer | view.inner | view.head, view.channel);
}

int AccessPattern::width() const {
  // 16 bytes are compiled, and one element. So are 8 bytes of a 16-bit type, since half of a head
  // of 72, 88 or 104 channels is no multiple of 16 bytes. FP8 takes as many elements as those
  // types.
  const int64_t bytes = element_bytes(problem_.dtype);
  const auto widest = static_cast<int>(kMaxAccessBytes / std::max<int64_t>(bytes, 2));
  const uint64_t bits = size_bits_ | (problem_.uses(core::kNorm) ? 0 : address_bits_);
  if (bits % widest == 0) return widest;
  return bytes == 2 && bits % 4 == 0 ? 4 : 1;
}

core::Features AccessPattern::features(int width) const {
  return features_ | ((address_bits_ & (width - 1)) != 0 ? core::kGenericLayout : 0);
}

bool AccessPattern::tables_allow(int width) const {
  const auto is_aligned = [&](const core::View& table) {
    const uint64_t bits = reinterpret_cast<uintptr_t>(table.data) |
                          static_cast<uint64_t>(table.outer | table.inner | table.head);
    if (table.data == nullptr) return true;
    const int64_t bytes = element_bytes(table.dtype);
    return table.channel == bytes && bits % std::min<int64_t>(width * bytes, kMaxAccessBytes) == 0;
  };
  return is_aligned(problem_.tables[0].cos) && is_aligned(problem_.tables[0].sin);
}

// No access is wider than kMaxAccessBytes, so that much alignment suits any Vec.
void AccessPattern::must_align(const void* data, int32_t dtype, int64_t strides,
                               int64_t channel_stride) {
  const auto bytes = static_cast<uint64_t>(element_bytes(dtype));
  const uint64_t misalignment =
      (reinterpret_cast<uintptr_t>(data) | static_cast<uint64_t>(strides)) % kMaxAccessBytes;
  address_bits_ |= misalignment >> std::countr_zero(bytes);
  if (channel_stride != static_cast<int64_t>(bytes)) address_bits_ |= 1;
}

void AccessPattern::add_strides(const core::View& view) {
  generic_unless(static_cast<uint64_t>(view.outer | view.inner | view.head) <= UINT32_MAX);
}

void AccessPattern::add_parameter(const core::SharedValues& values) {
  if (values.data == nullptr) return;
  must_align(values.data, values.dtype, values.head, values.channel);
  generic_unless(is_own_or_float32(values.dtype));
  if (values.dtype != problem_.dtype) features_ |= core::kFloat32Parameters;
}

bool AccessPattern::is_own_or_float32(int32_t dtype) const {
  return dtype == problem_.dtype || dtype == ROPEKIT_FLOAT32;
}

}  // namespace ropekit::gpu
