#include "core/layout.hpp"

#include <cstdlib>

#include "core/error.hpp"

namespace ropekit::core {

View view_of(const ropekit_tensor& tensor, int outer_dim, int inner_dim, int head_dim) {
  const int64_t bytes = element_bytes(tensor.dtype);
  return {{static_cast<char*>(tensor.data), stride_of(tensor, outer_dim) * bytes,
           stride_of(tensor, inner_dim) * bytes, stride_of(tensor, head_dim) * bytes, tensor.dtype},
          channel_stride_of(tensor)};
}

Layout Layout::of_data(int32_t layout, const ropekit_tensor& q, int64_t head_size) {
  struct Dims {
    const char* name;
    int batch, sequence, head;
  };
  static constexpr std::array<Dims, 6> kDims{{{"bshd", 0, 1, 2},
                                              {"sbhd", 1, 0, 2},
                                              {"bhsd", 0, 2, 1},
                                              {"thd", -1, 0, 1},
                                              {"bsd", 0, 1, -1},
                                              {"htd", -1, 1, 0}}};

  require(q.ndim == 3 || q.ndim == 4, "q must have 3 or 4 dimensions, but has shape ", shape_of(q));
  if (layout == ROPEKIT_NO_LAYOUT) {
    require(q.ndim == 3, "layout must be named (bshd, bhsd or sbhd) for 4-D input, since a wrong ",
            "guess would be silent; q has shape ", shape_of(q));
    layout = ROPEKIT_THD;
  }
  require(layout >= ROPEKIT_BSHD && layout <= ROPEKIT_HTD,
          "layout must be a ropekit_layout, but got ", layout);
  const Dims& dims = kDims[layout - ROPEKIT_BSHD];

  Layout result;
  result.name_ = dims.name;
  result.batch_dim_ = dims.batch;
  result.sequence_dim_ = dims.sequence;
  result.head_dim_ = dims.head;
  result.head_size_ = head_size;
  require(q.ndim == result.data_dims(), "layout ", dims.name, " needs ", result.data_dims(),
          " dimensions, but q has shape ", shape_of(q));
  result.batch_ = result.packed() ? 1 : q.shape[dims.batch];
  result.length_ = q.shape[dims.sequence];
  result.check_token_count("q");
  // A single dimension of tokens is always the inner one.
  result.batch_is_inner_ =
      result.batch_ > 1 &&
      (result.length_ == 1 || std::abs(q.strides[dims.batch]) < std::abs(q.strides[dims.sequence]));
  return result;
}

Layout Layout::of_indices(const ropekit_tensor& tensor, const char* name, int first_dim) {
  const int dims = tensor.ndim - first_dim;
  require(dims == 1 || dims == 2, name, " must have one or two token dimensions",
          first_dim > 0 ? " after the one for the axes" : "", ", but has shape ", shape_of(tensor));
  Layout result;
  result.batch_dim_ = dims - 2;
  result.sequence_dim_ = dims - 1;
  result.batch_ = dims == 2 ? tensor.shape[first_dim] : 1;
  result.length_ = tensor.shape[tensor.ndim - 1];
  result.check_token_count(name);
  return result;
}

Layout Layout::with_head_size(int64_t head_size) const {
  Layout result = *this;
  result.head_size_ = head_size;
  return result;
}

void Layout::check_token_count(const char* name) const {
  require(batch_ <= kMaxTokens && length_ <= kMaxTokens && batch_ * length_ <= kMaxTokens, name,
          " must have at most ", kMaxTokens, " tokens, but has ", batch_, " x ", length_);
}

Tokens Layout::tokens() const {
  return {static_cast<uint32_t>(batch_ * length_), Divider::by(batch_is_inner_ ? batch_ : length_),
          batch_is_inner_};
}

OperandShape Layout::shape_of_operand(const ropekit_tensor& data, const char* name) const {
  require(data.ndim == data_dims() && data.shape[sequence_dim_] == length_ &&
              (packed() || data.shape[batch_dim_] == batch_),
          name, " must have the tokens of q (layout ", name_, ", batch ", batch_, ", length ",
          length_, "), but has shape ", shape_of(data));
  const int64_t channels = data.shape[data.ndim - 1];
  const bool is_cut = joins_heads() && head_size_ > 0;
  require(!is_cut || channels % head_size_ == 0, "in layout bsd, the last dimension of ", name,
          " must be a multiple of the head size, ", head_size_, ", but it has shape ",
          shape_of(data));
  const int64_t head_size = is_cut ? head_size_ : channels;
  const int64_t head_count = is_cut          ? channels / head_size
                             : joins_heads() ? 1
                                             : data.shape[head_dim_];
  require(head_count <= kMaxHeads && head_size <= kMaxHeadSize, name, " must have at most ",
          kMaxHeads, " heads of ", kMaxHeadSize, " channels, but has ", head_count, " of ",
          head_size);
  return {.heads = static_cast<uint32_t>(head_count),
          .head_size = static_cast<uint32_t>(head_size)};
}

View Layout::view(const ropekit_tensor& data) const {
  View result = ordered_view(data, batch_dim_, sequence_dim_, head_dim_);
  if (joins_heads() && head_size_ < data.shape[data.ndim - 1])
    result.head = head_size_ * result.channel;
  return result;
}

View Layout::per_token(const ropekit_tensor& tensor, const char* name, Broadcast broadcast,
                       int first_dim, int trailing_dims) const {
  const bool batch_first = !packed() && batch_dim_ < sequence_dim_;
  const int sequence_dim = first_dim + (batch_first ? 1 : 0);
  const int batch_dim = packed() ? -1 : first_dim + (batch_first ? 0 : 1);
  const auto fits = [&](int dim, int64_t size, bool may_be_one) {
    return dim < 0 || tensor.shape[dim] == size || (may_be_one && tensor.shape[dim] == 1);
  };
  const std::array<int64_t, 2> sizes{batch_first ? batch_ : length_,
                                     batch_first ? length_ : batch_};
  require(tensor.ndim == first_dim + token_dims() + trailing_dims &&
              fits(batch_dim, batch_, broadcast != Broadcast::none) &&
              fits(sequence_dim, length_, broadcast == Broadcast::any),
          name, " must have ", first_dim > 0 ? "a dimension for the axes and then " : "",
          "the token dimensions ", Sizes{sizes.data(), token_dims()},
          trailing_dims > 0 ? " and then one for the pairs" : "", ", but has shape ",
          shape_of(tensor));
  return ordered_view(tensor, batch_dim, sequence_dim);
}

View Layout::ordered_view(const ropekit_tensor& tensor, int batch_dim, int sequence_dim,
                          int head_dim) const {
  return batch_is_inner_ ? view_of(tensor, sequence_dim, batch_dim, head_dim)
                         : view_of(tensor, batch_dim, sequence_dim, head_dim);
}

}  // namespace ropekit::core
