// Cambricon's two rotary embedding kernels, on ropekit's CPU and CUDA kernels. Each is one launch.
//
// Sine comes before cosine. Data is [total_seq_len, head_num, head_size], strides count elements,
// indices are int32, and the per-channel tables have the data's type. `queue` says where the
// pointers point. After a failure, ropekit_last_error() has the message.
#pragma once

#include "ropekit/compat/detail.hpp"

namespace ropekit::compat::cambricon {

enum class KernelStatus { KERNEL_STATUS_SUCCESS = 0, KERNEL_STATUS_FAILED = 1 };

namespace detail {

using namespace compat::detail;

// Data is [batch, seq, heads, d] or [tokens, heads, d].
struct Views {
  Tensor output;
  Tensor input;
  Tensor sin;
  Tensor cos;
  Tensor seq_offsets;
  Tensor cu_seq_lens;
};

inline Problem describe(const Views& views, bool interleaved) {
  Problem problem(views.input.ndim == 4 ? ROPEKIT_BSHD : ROPEKIT_THD, interleaved);
  problem.call.q_out = present(views.output, "output");
  problem.call.q = present(views.input, "input");
  problem.call.cu_seqlens = views.cu_seq_lens;
  if (is_given(views.cu_seq_lens)) problem.call.flags = ROPEKIT_TOKENS_END_AT_CU_SEQLENS;
  problem.tables.sin = present(views.sin, "sin_table");
  problem.tables.cos = present(views.cos, "cos_table");
  require_one_type(views.input, views.sin, "sin_table");
  require_one_type(views.input, views.cos, "cos_table");
  return problem;
}

// seq_offsets has the token dimensions if `discrete`, and else is [batch] or not given.
inline Problem rotary(const Views& views, bool interleaved, bool discrete) {
  Problem problem = describe(views, interleaved);
  const int64_t rotary_dim = views.cos.shape[views.cos.ndim - 1];
  require(rotary_dim > 0, "rotary_dim must be positive, but got ", rotary_dim);
  problem.tables.window.rotary_dim = rotary_dim;
  require(!discrete || is_given(views.seq_offsets),
          "discrete needs each token's position, but seq_offsets (position_ids) is null");
  (discrete ? problem.call.positions : problem.call.offsets) = views.seq_offsets;
  return problem;
}

// seq_offsets is [2, tokens...]: one axis for each half of the head. The halves share the tables.
inline Problem glm6b_rotary(const Views& views, bool interleaved) {
  Problem problem = describe(views, interleaved);
  problem.tables.window.blocks = 2;
  problem.tables.window.rotary_dim = views.input.shape[views.input.ndim - 1];
  problem.tables.second_cos = views.cos;
  problem.tables.second_sin = views.sin;
  problem.call.positions = present(views.seq_offsets, "seq_offsets");
  return problem;
}

inline Tensor indices(const int32_t* values, Tensor::Sizes sizes, Device device) {
  return values == nullptr ? Tensor() : Tensor(values, DType::int32, sizes, device);
}

// A packed batch's token count if the host can read it, and else its bound.
inline int64_t packed_tokens(const Tensor& boundaries, int64_t bound) {
  if (boundaries.device.type != ROPEKIT_CPU) return bound;
  const int64_t last = static_cast<const int32_t*>(boundaries.data)[boundaries.shape[0] - 1];
  return last < 0 ? bound : std::min(last, bound);  // the engine reports a bad boundary
}

// The engine tests only a packed batch's first token for overlaps, since its size may be a bound.
inline void require_no_overlaps(Problem exactly_sized) {
  if (exactly_sized.call.flags == 0) return;
  exactly_sized.call.flags = 0;
  exactly_sized.validate();
}

inline void run(Problem problem, Stream queue) {
  if (queue.device.type == ROPEKIT_CPU) require_no_overlaps(problem);
  problem.run(queue);
}

inline Tensor boundaries(const int32_t* cu_seq_lens, int64_t batch, Device device) {
  require(batch <= INT32_MAX, "batch must fit an int32, but got ", batch);
  return indices(cu_seq_lens, {batch + 1}, device);
}

template <class Body>
KernelStatus status_of(const Body& body) {
  try {
    body();
    return KernelStatus::KERNEL_STATUS_SUCCESS;
  } catch (const std::exception& error) {
    ropekit_detail_set_last_error(error.what());
    return KernelStatus::KERNEL_STATUS_FAILED;
  }
}

}  // namespace detail

// With cu_seq_lens the data is packed, and batch * max_seq_len only bounds the token count.
// Without, every sequence has max_seq_len tokens. seq_offsets holds each token's position if
// `discrete`, and else each sequence's first position, or is null. dynamic_ntk gives each sequence
// its own table.
inline KernelStatus invokeRotaryEmbedding(
    Stream queue, void* output, const void* input, const void* sin_table, const void* cos_table,
    const int32_t* seq_offsets, const int32_t* cu_seq_lens, int64_t batch, int64_t max_seq_len,
    int64_t head_num, int64_t head_size, int64_t rotary_seq_len, int64_t rotary_dim,
    int64_t rotary_stride, int64_t input_seq_stride, int64_t input_head_stride,
    int64_t output_seq_stride, int64_t output_head_stride, bool interleaved, bool discrete,
    bool dynamic_ntk, DType data_type) {
  return detail::status_of([&] {
    detail::require_not_negative({{"batch", batch},
                                  {"max_seq_len", max_seq_len},
                                  {"head_num", head_num},
                                  {"head_size", head_size},
                                  {"rotary_seq_len", rotary_seq_len},
                                  {"rotary_dim", rotary_dim}});
    const Device device = queue.device;
    const bool packed = cu_seq_lens != nullptr;
    const Tensor boundaries = detail::boundaries(cu_seq_lens, batch, device);
    const int64_t bound = detail::product(batch, max_seq_len, "batch * max_seq_len");
    const int64_t tokens = packed ? detail::packed_tokens(boundaries, bound) : bound;
    const auto data = [&](const void* memory, int64_t seq_stride, int64_t head_stride) {
      if (packed) {
        return Tensor::strided(memory, data_type, {tokens, head_num, head_size},
                               {seq_stride, head_stride, 1}, device);
      }
      const int64_t batch_stride = detail::product(max_seq_len, seq_stride, "a sequence's size");
      return Tensor::strided(memory, data_type, {batch, max_seq_len, head_num, head_size},
                             {batch_stride, seq_stride, head_stride, 1}, device);
    };
    const auto table = [&](const void* memory) {
      return Tensor::strided(
          memory, data_type, {dynamic_ntk ? batch : 1, rotary_seq_len, rotary_dim},
          {detail::product(rotary_seq_len, rotary_stride, "a table's size"), rotary_stride, 1},
          device);
    };
    const Tensor offsets = !discrete ? detail::indices(seq_offsets, {batch}, device)
                           : packed  ? detail::indices(seq_offsets, {tokens}, device)
                                     : detail::indices(seq_offsets, {batch, max_seq_len}, device);
    const detail::Views views{data(output, output_seq_stride, output_head_stride),
                              data(input, input_seq_stride, input_head_stride),
                              table(sin_table),
                              table(cos_table),
                              offsets,
                              boundaries};
    detail::run(detail::rotary(views, interleaved, discrete), queue);
  });
}

// seq_offsets is [2, total_seq_len]. Its rows drive the two halves of the head, each a RoPE of its
// own, through one table that is head_size / 2 wide.
inline KernelStatus invokeGlm6BRotaryEmbedding(
    Stream queue, void* output, const void* input, const void* sin_table, const void* cos_table,
    const int32_t* seq_offsets, const int32_t* cu_seq_lens, int64_t batch, int64_t max_seq_len,
    int64_t total_seq_len, int64_t head_num, int64_t head_size, int64_t rotary_seq_len,
    int64_t rotary_stride, int64_t input_seq_stride, int64_t input_head_stride,
    int64_t output_seq_stride, int64_t output_head_stride, bool interleaved, DType data_type) {
  return detail::status_of([&] {
    detail::require_not_negative({{"batch", batch},
                                  {"max_seq_len", max_seq_len},
                                  {"total_seq_len", total_seq_len},
                                  {"head_num", head_num},
                                  {"head_size", head_size},
                                  {"rotary_seq_len", rotary_seq_len}});
    const Device device = queue.device;
    const Tensor boundaries = detail::boundaries(cu_seq_lens, batch, device);
    const int64_t tokens = cu_seq_lens != nullptr
                               ? detail::packed_tokens(boundaries, total_seq_len)
                               : detail::product(batch, max_seq_len, "batch * max_seq_len");
    detail::require(tokens <= total_seq_len, "total_seq_len must cover batch * max_seq_len, ",
                    tokens, ", but got ", total_seq_len);
    const auto data = [&](const void* memory, int64_t seq_stride, int64_t head_stride) {
      return Tensor::strided(memory, data_type, {tokens, head_num, head_size},
                             {seq_stride, head_stride, 1}, device);
    };
    const auto table = [&](const void* memory) {
      return Tensor::strided(memory, data_type, {rotary_seq_len, head_size / 2}, {rotary_stride, 1},
                             device);
    };
    const detail::Views views{
        data(output, output_seq_stride, output_head_stride),
        data(input, input_seq_stride, input_head_stride),
        table(sin_table),
        table(cos_table),
        Tensor::strided(seq_offsets, DType::int32, {2, tokens}, {total_seq_len, 1}, device),
        boundaries};
    detail::run(detail::glm6b_rotary(views, interleaved), queue);
  });
}

}  // namespace ropekit::compat::cambricon
