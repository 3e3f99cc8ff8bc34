#include "bindings/compat.hpp"

#include <nanobind/stl/string_view.h>

#include <tuple>
#include <vector>

#include "bindings/arrays.hpp"
#include "ropekit/compat/aiter.hpp"
#include "ropekit/compat/ascend.hpp"
#include "ropekit/compat/cambricon.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

namespace aiter = compat::aiter;
namespace ascend = compat::ascend;
namespace cambricon = compat::cambricon;
using compat::detail::is_given, compat::detail::kAny, compat::detail::Problem;
using compat::detail::require, compat::detail::shaped, compat::detail::ShapeOf;

// Runs on the stream that the framework of `array` has made current, without the GIL.
template <class Call>
void run_beside(nb::handle array, Device device, const Call& call) {
  const Stream stream = stream_of(array, device);
  const nb::gil_scoped_release released;
  call(stream);
}

void run(Problem problem, nb::handle q) {
  run_beside(q, problem.call.q.device, [&](Stream stream) { problem.run(stream); });
}

// ---- AITER ----

using Names = std::vector<const char*>;

// `data` names the outputs and then the inputs, and `further` the arguments before the three flags.
template <class... Parameters>
nb::object aiter_function(void (*function)(Parameters...), Names data, const Names& further) {
  const size_t outputs = data.size() / 2;
  Names names = std::move(data);
  names.insert(names.end(), further.begin(), further.end());
  names.insert(names.end(), {"rotate_style", "reuse_freqs_front_part", "nope_first"});

  return nb::cpp_function([=](const nb::args& given) {
    require(given.size() == names.size(), "expected ", names.size(), " arguments");
    size_t next = 0;
    const auto read = [&]<class T>(T& value) {
      const size_t i = next++;
      if constexpr (std::is_same_v<T, Tensor>) {
        value = view_of(given[i], names[i], i < outputs ? Use::write : Use::read);
      } else if constexpr (std::is_same_v<T, int64_t>) {
        value = integer_of(given[i], names[i]);
      } else if constexpr (std::is_same_v<T, bool>) {
        value = static_cast<bool>(nb::bool_(nb::handle(given[i])));
      }
    };
    std::tuple<std::decay_t<Parameters>...> values;
    std::apply([&](auto&... value) { (read(value), ...); }, values);
    run_beside(given[0], std::get<0>(values).device, [&](Stream stream) {
      std::get<Stream>(values) = stream;
      std::apply(function, values);
    });
  });
}

nb::dict aiter_functions() {
  const Names forward{"output", "input"};
  const Names backward{"input_grads", "output_grads"};
  const Names forward_2c{"output_x", "output_y", "input_x", "input_y"};
  const Names backward_2c{"input_grads_x", "input_grads_y", "output_grads_x", "output_grads_y"};
  const Names freqs{"freqs"};
  const Names cached{"cos", "sin"};
  const Names positions{"cos", "sin", "positions"};
  const Names offsets{"cos", "sin", "positions", "offsets"};
  const Names thd{"cu_seqlens", "freqs"};
  const Names image{"cos_h", "sin_h", "cos_w", "sin_w", "img_height", "img_width"};

  nb::dict functions;
  const auto add = [&](const char* name, auto function, const Names& data, const Names& further) {
    functions[name] = aiter_function(function, data, further);
  };
  add("rope_fwd", aiter::rope_fwd_impl, forward, freqs);
  add("rope_bwd", aiter::rope_bwd_impl, backward, freqs);
  add("rope_2c_fwd", aiter::rope_2c_fwd_impl, forward_2c, freqs);
  add("rope_2c_bwd", aiter::rope_2c_bwd_impl, backward_2c, freqs);
  add("rope_cached_fwd", aiter::rope_cached_fwd_impl, forward, cached);
  add("rope_cached_bwd", aiter::rope_cached_bwd_impl, backward, cached);
  add("rope_cached_2c_fwd", aiter::rope_cached_2c_fwd_impl, forward_2c, cached);
  add("rope_cached_2c_bwd", aiter::rope_cached_2c_bwd_impl, backward_2c, cached);
  add("rope_cached_positions_fwd", aiter::rope_cached_positions_fwd_impl, forward, positions);
  add("rope_cached_positions_2c_fwd", aiter::rope_cached_positions_2c_fwd_impl, forward_2c,
      positions);
  add("rope_cached_positions_offsets_fwd", aiter::rope_cached_positions_offsets_fwd_impl, forward,
      offsets);
  add("rope_cached_positions_offsets_2c_fwd", aiter::rope_cached_positions_offsets_2c_fwd_impl,
      forward_2c, offsets);
  add("rope_thd_fwd", aiter::rope_thd_fwd_impl, forward, thd);
  add("rope_thd_bwd", aiter::rope_thd_bwd_impl, backward, thd);
  add("rope_2d_fwd", aiter::rope_2d_fwd_impl, forward, image);
  add("rope_2d_bwd", aiter::rope_2d_bwd_impl, backward, image);
  return functions;
}

// ---- Cambricon: shapes stand for the sizes and strides that the C++ functions take ----

cambricon::detail::Views cambricon_views(nb::handle output, nb::handle input, nb::handle sin_cache,
                                         nb::handle cos_cache, nb::handle position_ids) {
  const cambricon::detail::Views views{view_of(output, "output", Use::write),
                                       view_of(input, "input"), view_of(sin_cache, "sin_cache"),
                                       view_of(cos_cache, "cos_cache"),
                                       view_of(position_ids, "position_ids")};
  require(views.input.ndim == 3 || views.input.ndim == 4,
          "input must be [batch, seq, heads, d] or [total, heads, d], but has shape ",
          ShapeOf{views.input});
  return views;
}

// `ids` has `axes` leading dimensions, and then one value per token, in the input's shape or flat.
Tensor per_token(const Tensor& ids, const Tensor& input, int axes) {
  Tensor view = ids;
  const int64_t* tokens = input.shape;
  if (input.ndim == 4 && ids.ndim == axes + 1 && ids.shape[axes] == tokens[0] * tokens[1]) {
    view.ndim = axes + 2;
    std::copy_n(tokens, 2, view.shape + axes);
    view.strides[axes] = ids.strides[axes] * tokens[1];
    view.strides[axes + 1] = ids.strides[axes];
  }
  require(std::equal(tokens, tokens + input.ndim - 2, view.shape + std::min(axes, view.ndim),
                     view.shape + view.ndim) &&
              (axes == 0 || view.shape[0] == 2),
          "position_ids must hold ", axes == 0 ? "" : "two rows of ",
          "one position for each token of input, ", ShapeOf{input}, ", but has shape ",
          ShapeOf{ids});
  return view;
}

void cambricon_rotary(nb::handle output, nb::handle input, nb::handle sin_cache,
                      nb::handle cos_cache, nb::handle position_ids, nb::handle cu_seqlens,
                      bool interleaved, bool discrete, bool dynamic_ntk, nb::handle max_seqlen) {
  auto views = cambricon_views(output, input, sin_cache, cos_cache, position_ids);
  views.cu_seq_lens = view_of(cu_seqlens, "cu_seqlens");
  const bool packed = is_given(views.cu_seq_lens);
  require(packed == (views.input.ndim == 3),
          "cu_seqlens must be given exactly when input is [total, heads, d], but input has shape ",
          ShapeOf{views.input});
  const int64_t longest = integer_of(max_seqlen, "max_seqlen");
  compat::detail::require_not_negative({{"max_seqlen", longest}});
  require(packed || longest == views.input.shape[1],
          "max_seqlen must be the length of a padded input, ", views.input.shape[1], ", but got ",
          longest);
  if (dynamic_ntk) {
    shaped(views.cos, "cos_cache", {kAny, kAny, kAny},
           "[batch, rows, rotary_dim] with dynamic_ntk");
  } else {
    shaped(views.cos, "cos_cache", {kAny, kAny}, "[rows, rotary_dim] without dynamic_ntk");
  }
  if (discrete && is_given(views.seq_offsets)) {
    views.seq_offsets = per_token(views.seq_offsets, views.input, 0);
  }
  const Problem problem = cambricon::detail::rotary(views, interleaved, discrete);
  cambricon::detail::require_no_overlaps(problem);  // an array's size is exact on any device
  run(problem, input);
}

void cambricon_glm6b_rotary(nb::handle output, nb::handle input, nb::handle sin_cache,
                            nb::handle cos_cache, nb::handle position_ids, bool interleaved) {
  auto views = cambricon_views(output, input, sin_cache, cos_cache, position_ids);
  shaped(views.cos, "cos_cache", {kAny, views.input.shape[views.input.ndim - 1] / 2},
         "[rows, head_size / 2]");
  views.seq_offsets = per_token(views.seq_offsets, views.input, 1);
  run(cambricon::detail::glm6b_rotary(views, interleaved), input);
}

// ---- Ascend ----

void ascend_rotary_pos_emb(nb::handle q, nb::handle k, nb::handle cos, nb::handle sin,
                           nb::handle layout, nb::handle rotary_mode) {
  require<ROPEKIT_INVALID_TYPE>(nb::isinstance<nb::str>(rotary_mode),
                                "rotary_mode must be a str, but got ",
                                Py_TYPE(rotary_mode.ptr())->tp_name);
  run(ascend::detail::rotary_pos_emb(view_of(q, "q", Use::write), view_of(k, "k", Use::write),
                                     view_of(cos, "cos"), view_of(sin, "sin"),
                                     integer_of(layout, "layout"),
                                     nb::cast<std::string_view>(rotary_mode)),
      q);
}

Problem whole_heads(nb::handle q, nb::handle k, nb::handle cos, nb::handle sin) {
  return ascend::detail::whole_heads(view_of(q, "q", Use::write), view_of(k, "k", Use::write),
                                     view_of(cos, "cos"), view_of(sin, "sin"));
}

void ascend_rope_fused(nb::handle q, nb::handle k, nb::handle cos, nb::handle sin) {
  run(whole_heads(q, k, cos, sin), q);
}

void ascend_rope_manual(nb::handle q, nb::handle k, nb::handle cos, nb::handle sin,
                        nb::handle scratch) {
  const Problem problem = whole_heads(q, k, cos, sin);
  const Tensor flat = view_of(scratch, "scratch", Use::write);
  run_beside(q, problem.call.q.device,
             [&](Stream stream) { ascend::detail::run_manual(problem, flat, stream); });
}

void ascend_muls(nb::handle x, nb::handle scalar, nb::handle out) {
  const Tensor input = view_of(x, "x");
  const auto factor = static_cast<float>(real_of(scalar, "scalar"));
  const Tensor output = view_of(out, "out", Use::write);
  run_beside(x, input.device, [&](Stream stream) { ascend::muls(input, factor, output, stream); });
}

}  // namespace

void bind_compat(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto flag = nb::arg();
  module.attr("aiter") = aiter_functions();
  module.def("cambricon_rotary", cambricon_rotary, any, any, any, any, any, any, flag, flag, flag,
             any);
  module.def("cambricon_glm6b_rotary", cambricon_glm6b_rotary, any, any, any, any, any, flag);
  module.def("ascend_rotary_pos_emb", ascend_rotary_pos_emb, any, any, any, any, any, any);
  module.def("ascend_rope_fused", ascend_rope_fused);
  module.def("ascend_rope_manual", ascend_rope_manual);
  module.def("ascend_muls", ascend_muls, any, any, any);
}

}  // namespace ropekit::python
