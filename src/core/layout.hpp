// Maps the caller's dimensions onto the Problem's (outer, inner) tokens.
#pragma once

#include "core/problem.hpp"
#include "core/tensors.hpp"

namespace ropekit::core {

// The view with these dimensions of `tensor`, and its last for the channels. -1 stands for none.
View view_of(const ropekit_tensor& tensor, int outer_dim, int inner_dim = -1, int head_dim = -1);

class Layout {
 public:
  // That of data such as q. Layout bsd is cut into heads of `head_size`, or for 0 is one head.
  static Layout of_data(int32_t layout, const ropekit_tensor& q, int64_t head_size = 0);
  // That of a call with no q, whose tokens are the dimensions of `tensor` from `first_dim` on.
  static Layout of_indices(const ropekit_tensor& tensor, const char* name, int first_dim);

  [[nodiscard]] Layout with_head_size(int64_t head_size) const;

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] bool joins_heads() const { return head_dim_ < 0; }
  [[nodiscard]] int64_t batch() const { return batch_; }
  [[nodiscard]] int64_t length() const { return length_; }
  [[nodiscard]] bool packed() const { return batch_dim_ < 0; }
  [[nodiscard]] int token_dims() const { return packed() ? 1 : 2; }
  [[nodiscard]] Tokens tokens() const;

  // Refuses data whose tokens are not q's, or that is past the limits.
  // Inline, so that the large result is built where it is kept.
  [[nodiscard]] Operand operand(const ropekit_tensor& data, const char* name) const {
    const OperandShape shape = shape_of_operand(data, name);
    const View in = view(data);
    return {shape, in, {{.scale = 1}, {.scale = 1}}};
  }
  [[nodiscard]] View view(const ropekit_tensor& data) const;

  enum class Broadcast { none, batch, any };
  // Refuses a tensor whose dimensions [first_dim, first_dim + token_dims) are not the tokens'.
  [[nodiscard]] View per_token(const ropekit_tensor& tensor, const char* name, Broadcast broadcast,
                               int first_dim = 0, int trailing_dims = 0) const;
  [[nodiscard]] View ordered_view(const ropekit_tensor& tensor, int batch_dim, int sequence_dim,
                                  int head_dim = -1) const;

 private:
  [[nodiscard]] OperandShape shape_of_operand(const ropekit_tensor& data, const char* name) const;
  void check_token_count(const char* name) const;
  [[nodiscard]] int data_dims() const { return token_dims() + (joins_heads() ? 1 : 2); }

  const char* name_ = "thd";
  int batch_dim_ = -1;
  int sequence_dim_ = 0;
  int head_dim_ = 1;
  int64_t head_size_ = 0;
  int64_t batch_ = 1;
  int64_t length_ = 0;
  bool batch_is_inner_ = false;
};

}  // namespace ropekit::core
