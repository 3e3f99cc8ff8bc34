#include "cuda/decode_plan.hpp"

#include <bit>

#include "core/tensors.hpp"

namespace ropekit::cuda {
namespace {

using core::ceil_div;

// Past this many pairs for each multiprocessor, sharing coefficients wins.
constexpr uint64_t kMostPairsPerMultiprocessor = 12288;

// Fills a DecodeCall, and notes whatever does not fit one.
class Packer {
 public:
  Packer(const core::Job& job, DecodeCall& call)
      : job_(job),
        problem_(job.problem),
        call_(call),
        along_inner_(problem_.tokens.inner.divisor == problem_.tokens.count) {}

  // Returns the number of rows, or 0 if the call does not fit.
  uint32_t pack() {
    require(along_inner_ || problem_.tokens.inner.divisor == 1);
    pack_positions();
    if (problem_.source == core::Source::frequencies) {
      call_.cos_factor = static_cast<float>(problem_.amplitude);
      call_.sin_factor = problem_.window.adjoint ? -call_.cos_factor : call_.cos_factor;
    } else {
      pack_tables();
    }
    call_.half_window = problem_.window.pairs;
    call_.first_head_of_k = pack_operand(core::kQ, 0);
    call_.first_head_of_v = pack_operand(core::kK, call_.first_head_of_k);
    const uint32_t heads = pack_operand(core::kV, call_.first_head_of_v);
    call_.slots = indices(job_.stages.slots);
    call_.page_size = job_.stages.page_size;
    call_.slot_count = narrow(job_.stages.slot_count);
    return fits_ ? heads / kDecodeHeads : 0;
  }

 private:
  void require(bool condition) { fits_ &= condition; }

  uint32_t narrow(int64_t value) {
    require(value >= 0 && value <= UINT32_MAX);
    return static_cast<uint32_t>(value);
  }

  [[nodiscard]] int64_t token_stride(core::TokenStrides strides) const {
    return along_inner_ ? strides.inner : strides.outer;
  }

  // Whether the tokens are one sequence. Otherwise each is a sequence of its own.
  [[nodiscard]] bool along_sequence() const {
    return along_inner_ != problem_.tokens.batch_is_inner;
  }

  Strided strided(const void* data, int32_t dtype, int64_t token, int64_t inner,
                  int64_t origin = 0) {
    if (data == nullptr) return {};
    const int64_t bytes = core::element_bytes(dtype);
    return {reinterpret_cast<uintptr_t>(data) + static_cast<uint64_t>(origin * bytes),
            narrow(token * bytes), narrow(inner * bytes)};
  }

  TokenIndices indices(const core::Indices& given) {
    TokenIndices packed{strided(given.data, given.dtype, token_stride(given.strides), 0)};
    packed.inner = given.dtype == ROPEKIT_INT64 ? 4 : 0;
    return packed;
  }

  void pack_positions() {
    const core::Positions& positions = problem_.positions;
    require(positions.plain && !positions.on_grid && positions.axis_stride == 0);
    call_.positions = indices(positions.given);
    call_.offset = positions.offset;
    call_.position_step = positions.given.data == nullptr && along_sequence() ? 1 : 0;
  }

  void pack_tables() {
    const core::Tables& tables = problem_.tables;
    const auto packed = [&](const core::Table& table) {
      const Strided rows =
          strided(table.data, tables.dtype, along_sequence() ? 0 : table.sequence, table.row);
      const int64_t packet_bytes = kDecodeWidth * core::element_bytes(tables.dtype);
      require(table.column == 1 && (rows.base | rows.token | rows.inner) % packet_bytes == 0);
      return rows;
    };
    require(problem_.source == core::Source::cos_sin && !tables.one_per_block);
    require(tables.dtype == problem_.dtype || tables.dtype == ROPEKIT_FLOAT32);
    require(!problem_.window.eager || !problem_.fused);
    call_.tables = {.cos = packed(tables.of_axis[0].cos),
                    .sin = packed(tables.of_axis[0].sin),
                    .rows = narrow(tables.of_axis[0].rows),
                    .pair_step = tables.pair_step,
                    .gap = tables.pair_step == 2 ? kDecodeWidth : tables.partner_step,
                    .are_float32 = tables.dtype == ROPEKIT_FLOAT32,
                    .adjoint = problem_.window.adjoint,
                    .eager = problem_.window.eager};
  }

  // Returns the next operand's first head.
  uint32_t pack_operand(uint32_t index, uint32_t first_head) {
    const core::Operand& operand = problem_.operands[index];
    call_.end_heads[index] = first_head + operand.heads;
    if (operand.heads == 0) return first_head;
    require(!operand.visits_whole_head || operand.head_size == 2 * problem_.window.pairs);
    const auto heads = [&](const core::Heads& tensor, int64_t token) {
      return strided(tensor.data, problem_.dtype, token, tensor.head,
                     operand.window_start - first_head * tensor.head);
    };
    call_.operands[index] = {heads(operand.in, token_stride(operand.in.token)),
                             heads(operand.out, token_stride(operand.out.token))};

    DecodeCall::OperandStages& stages = call_.stages[index];
    if (const core::Norm& norm = job_.stages.norms[index]; norm.weight != nullptr) {
      require(norm.dtype == problem_.dtype && !norm.across_heads && !norm.weight_per_head);
      require(std::has_single_bit(problem_.window.pairs));
      stages.weight = reinterpret_cast<uintptr_t>(norm.weight);
      call_.has_norm = true;
      call_.root = core::Root<float>::of(norm);
      call_.weight_offset = static_cast<float>(norm.weight_offset);
    }
    if (const core::Cache& cache = job_.stages.caches[index]; cache.rows.data != nullptr) {
      stages.cache = heads(cache.rows, cache.rows.token.inner);
      stages.page_stride = cache.rows.token.outer * core::element_bytes(cache.dtype);
      call_.caches_convert |= cache.dtype != problem_.dtype || cache.scale != 1;
    }
    return first_head + ceil_div(operand.heads, kDecodeHeads) * kDecodeHeads;
  }

  const core::Job& job_;
  const core::Problem& problem_;
  DecodeCall& call_;
  bool along_inner_;
  bool fits_ = true;
};

bool has_decode_kernel(const core::Job& job) {
  const core::Problem& problem = job.problem;
  const core::Window& window = problem.window;
  return (problem.dtype == ROPEKIT_FLOAT32 || has_only_short_results(job)) &&
         window.reads_adjacent == window.writes_adjacent && !window.has_blocks &&
         window.pairs > 0 && window.pairs <= kDecodeMostPairs && !job.stages.data_is_paged &&
         packet_width(job) >= kDecodeWidth;
}

}  // namespace

std::optional<DecodePlan> plan_decode(const core::Job& job, const DeviceTraits& device) {
  const core::Problem& problem = job.problem;
  const uint64_t pairs = heads_of_a_token(problem) * problem.window.pairs;
  const uint64_t most_pairs = kMostPairsPerMultiprocessor * device.multiprocessors;
  if (pairs > most_pairs / problem.tokens.count || !has_decode_kernel(job)) return {};

  DecodePlan plan{};
  const uint32_t rows = Packer(job, plan.call).pack();
  if (rows == 0) return {};
  auto& [grid, block, shared_bytes] = plan.shape;
  block.x = problem.window.pairs / kDecodeWidth;
  block.y = even_part(rows, kDecodeThreads / block.x);
  grid = {problem.tokens.count, ceil_div(rows, block.y)};
  return plan;
}

}  // namespace ropekit::cuda
