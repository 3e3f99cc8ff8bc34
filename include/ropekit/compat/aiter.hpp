// AMD AITER's sixteen RoPE functions, on ropekit's CPU and CUDA kernels. Each is one launch.
//
// Data is [s, b, h, d], and tables are [rows, 1, 1, f]. rotate_style is 0 for half pairing and 1
// for interleaved. With reuse_freqs_front_part a table has one value per pair, and else one per
// channel. nope_first puts the rotated channels at the head's end. An output may be its own input.
// A refused call throws Error. The last argument is ropekit's own; AITER takes the stream from
// PyTorch.
#pragma once

#include "ropekit/compat/detail.hpp"

namespace ropekit::compat::aiter {
namespace detail {

using namespace compat::detail;

class Call {
 public:
  Call(int64_t rotate_style, bool reuse_freqs_front_part, bool nope_first)
      : problem_(ROPEKIT_SBHD, rotate_style == 1),
        channels_per_column_(reuse_freqs_front_part ? 2 : 1),
        nope_first_(nope_first) {
    require(rotate_style == 0 || rotate_style == 1,
            "rotate_style must be 0 (half) or 1 (interleaved), but got ", rotate_style);
  }

  Call& x(const Tensor& output, const Tensor& input) {
    problem_.call.q_out = present(output, "output");
    problem_.call.q = present(input, "input");
    return *this;
  }

  Call& y(const Tensor& output, const Tensor& input) {
    problem_.call.k_out = present(output, "output_y");
    problem_.call.k = present(input, "input_y");
    return *this;
  }

  Call& freqs(const Tensor& angles) {
    problem_.tables.angles = table(angles, "freqs");
    return window(angles);
  }

  Call& cached(const Tensor& cos, const Tensor& sin) {
    problem_.tables.cos = table(cos, "cos");
    problem_.tables.sin = table(sin, "sin");
    return window(cos);
  }

  Call& positions(const Tensor& rows) {
    problem_.call.positions = shaped(rows, "positions", {kAny, kAny}, "[s, b]");
    return *this;
  }

  Call& offsets(const Tensor& rows) {
    problem_.call.offsets = shaped(rows, "offsets", {kAny, kAny}, "[s, b]");
    return *this;
  }

  Call& packed(const Tensor& cu_seqlens) {
    problem_.call.layout = ROPEKIT_THD;
    problem_.call.cu_seqlens = present(cu_seqlens, "cu_seqlens");
    return *this;
  }

  // Two blocks: the first turns with a token's row in the image, and the second with its column.
  Call& image(const Tensor& cos_h, const Tensor& sin_h, const Tensor& cos_w, const Tensor& sin_w,
              int64_t height, int64_t width) {
    require(height > 0 && width > 0, "img_height and img_width must be positive, but got ", height,
            " and ", width);
    const int64_t pixels = product(height, width, "img_height * img_width");
    const Tensor data = problem_.call.q;
    require(has_shape(data, {kAny, pixels, kAny, kAny}), "input must be [b, ", height, " * ", width,
            ", h, d], but has shape ", ShapeOf{data});
    problem_.call.layout = ROPEKIT_BSHD;
    ropekit_tables& tables = problem_.tables;
    tables.window.rotary_dim = data.shape[3];
    tables.window.blocks = 2;
    tables.grid_width = width;
    tables.cos = axis_table(cos_h, "cos_h", 1, height);
    tables.sin = axis_table(sin_h, "sin_h", 1, height);
    tables.second_cos = axis_table(cos_w, "cos_w", cos_w.shape[1] == 1 ? 2 : 1, width);
    tables.second_sin = axis_table(sin_w, "sin_w", sin_w.shape[1] == 1 ? 2 : 1, width);
    return *this;
  }

  void forward(Stream stream) { problem_.run(stream); }

  void backward(Stream stream) {
    problem_.call.flags = ROPEKIT_ADJOINT;
    problem_.run(stream);
  }

 private:
  static Tensor table(const Tensor& values, const char* name) {
    return keep_dims(shaped(values, name, {kAny, 1, 1, kAny}, "[rows, 1, 1, f]"), {0, 3});
  }

  Call& window(const Tensor& values) {
    require(values.shape[3] > 0, "a table must have columns, but has shape ", ShapeOf{values});
    const int64_t width = product(values.shape[3], channels_per_column_, "the rotated width");
    problem_.tables.window.rotary_dim = width;
    problem_.tables.window.rotary_offset = nope_first_ ? -width : 0;
    return *this;
  }

  [[nodiscard]] Tensor axis_table(const Tensor& values, const char* name, int row_dim,
                                  int64_t rows) const {
    const int64_t columns = problem_.tables.window.rotary_dim / 2 / channels_per_column_;
    require(has_shape(present(values, name), {1, kAny, kAny, columns}) &&
                values.shape[3 - row_dim] == 1 && values.shape[row_dim] >= rows,
            name, " must be ", row_dim == 1 ? "[1, n, 1, " : "[1, 1, n, ", columns,
            "] with n at least ", rows, ", but has shape ", ShapeOf{values});
    return keep_dims(values, {row_dim, 3});
  }

  Problem problem_;
  int64_t channels_per_column_;
  bool nope_first_;
};

}  // namespace detail

// freqs holds finished angles, in radians.
inline void rope_fwd_impl(const Tensor& output, const Tensor& input, const Tensor& freqs,
                          int64_t rotate_style, bool reuse_freqs_front_part, bool nope_first,
                          Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output, input)
      .freqs(freqs)
      .forward(stream);
}

inline void rope_bwd_impl(const Tensor& input_grads, const Tensor& output_grads,
                          const Tensor& freqs, int64_t rotate_style, bool reuse_freqs_front_part,
                          bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(input_grads, output_grads)
      .freqs(freqs)
      .backward(stream);
}

inline void rope_2c_fwd_impl(const Tensor& output_x, const Tensor& output_y, const Tensor& input_x,
                             const Tensor& input_y, const Tensor& freqs, int64_t rotate_style,
                             bool reuse_freqs_front_part, bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output_x, input_x)
      .y(output_y, input_y)
      .freqs(freqs)
      .forward(stream);
}

inline void rope_2c_bwd_impl(const Tensor& input_grads_x, const Tensor& input_grads_y,
                             const Tensor& output_grads_x, const Tensor& output_grads_y,
                             const Tensor& freqs, int64_t rotate_style, bool reuse_freqs_front_part,
                             bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(input_grads_x, output_grads_x)
      .y(input_grads_y, output_grads_y)
      .freqs(freqs)
      .backward(stream);
}

inline void rope_cached_fwd_impl(const Tensor& output, const Tensor& input, const Tensor& cos,
                                 const Tensor& sin, int64_t rotate_style,
                                 bool reuse_freqs_front_part, bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output, input)
      .cached(cos, sin)
      .forward(stream);
}

inline void rope_cached_bwd_impl(const Tensor& input_grads, const Tensor& output_grads,
                                 const Tensor& cos, const Tensor& sin, int64_t rotate_style,
                                 bool reuse_freqs_front_part, bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(input_grads, output_grads)
      .cached(cos, sin)
      .backward(stream);
}

inline void rope_cached_2c_fwd_impl(const Tensor& output_x, const Tensor& output_y,
                                    const Tensor& input_x, const Tensor& input_y, const Tensor& cos,
                                    const Tensor& sin, int64_t rotate_style,
                                    bool reuse_freqs_front_part, bool nope_first,
                                    Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output_x, input_x)
      .y(output_y, input_y)
      .cached(cos, sin)
      .forward(stream);
}

inline void rope_cached_2c_bwd_impl(const Tensor& input_grads_x, const Tensor& input_grads_y,
                                    const Tensor& output_grads_x, const Tensor& output_grads_y,
                                    const Tensor& cos, const Tensor& sin, int64_t rotate_style,
                                    bool reuse_freqs_front_part, bool nope_first,
                                    Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(input_grads_x, output_grads_x)
      .y(input_grads_y, output_grads_y)
      .cached(cos, sin)
      .backward(stream);
}

// positions is [s, b], and names each token's row. A row outside the table is an error.
inline void rope_cached_positions_fwd_impl(const Tensor& output, const Tensor& input,
                                           const Tensor& cos, const Tensor& sin,
                                           const Tensor& positions, int64_t rotate_style,
                                           bool reuse_freqs_front_part, bool nope_first,
                                           Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output, input)
      .cached(cos, sin)
      .positions(positions)
      .forward(stream);
}

inline void rope_cached_positions_2c_fwd_impl(const Tensor& output_x, const Tensor& output_y,
                                              const Tensor& input_x, const Tensor& input_y,
                                              const Tensor& cos, const Tensor& sin,
                                              const Tensor& positions, int64_t rotate_style,
                                              bool reuse_freqs_front_part, bool nope_first,
                                              Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output_x, input_x)
      .y(output_y, input_y)
      .cached(cos, sin)
      .positions(positions)
      .forward(stream);
}

// The row is positions + offsets.
inline void rope_cached_positions_offsets_fwd_impl(const Tensor& output, const Tensor& input,
                                                   const Tensor& cos, const Tensor& sin,
                                                   const Tensor& positions, const Tensor& offsets,
                                                   int64_t rotate_style,
                                                   bool reuse_freqs_front_part, bool nope_first,
                                                   Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output, input)
      .cached(cos, sin)
      .positions(positions)
      .offsets(offsets)
      .forward(stream);
}

inline void rope_cached_positions_offsets_2c_fwd_impl(
    const Tensor& output_x, const Tensor& output_y, const Tensor& input_x, const Tensor& input_y,
    const Tensor& cos, const Tensor& sin, const Tensor& positions, const Tensor& offsets,
    int64_t rotate_style, bool reuse_freqs_front_part, bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output_x, input_x)
      .y(output_y, input_y)
      .cached(cos, sin)
      .positions(positions)
      .offsets(offsets)
      .forward(stream);
}

// Data is [t, h, d], and each sequence restarts at row 0.
inline void rope_thd_fwd_impl(const Tensor& output, const Tensor& input, const Tensor& cu_seqlens,
                              const Tensor& freqs, int64_t rotate_style,
                              bool reuse_freqs_front_part, bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output, input)
      .packed(cu_seqlens)
      .freqs(freqs)
      .forward(stream);
}

inline void rope_thd_bwd_impl(const Tensor& input_grads, const Tensor& output_grads,
                              const Tensor& cu_seqlens, const Tensor& freqs, int64_t rotate_style,
                              bool reuse_freqs_front_part, bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(input_grads, output_grads)
      .packed(cu_seqlens)
      .freqs(freqs)
      .backward(stream);
}

// Data is [b, H * W, h, d]. The height tables are [1, H', 1, f], and the width tables [1, 1, W', f]
// or [1, W', 1, f]. nope_first has no effect.
inline void rope_2d_fwd_impl(const Tensor& output, const Tensor& input, const Tensor& cos_h,
                             const Tensor& sin_h, const Tensor& cos_w, const Tensor& sin_w,
                             int64_t img_height, int64_t img_width, int64_t rotate_style,
                             bool reuse_freqs_front_part, bool nope_first, Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(output, input)
      .image(cos_h, sin_h, cos_w, sin_w, img_height, img_width)
      .forward(stream);
}

inline void rope_2d_bwd_impl(const Tensor& input_grads, const Tensor& output_grads,
                             const Tensor& cos_h, const Tensor& sin_h, const Tensor& cos_w,
                             const Tensor& sin_w, int64_t img_height, int64_t img_width,
                             int64_t rotate_style, bool reuse_freqs_front_part, bool nope_first,
                             Stream stream = {}) {
  detail::Call(rotate_style, reuse_freqs_front_part, nope_first)
      .x(input_grads, output_grads)
      .image(cos_h, sin_h, cos_w, sin_w, img_height, img_width)
      .backward(stream);
}

}  // namespace ropekit::compat::aiter
