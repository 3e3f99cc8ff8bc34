#include "bindings/compat.hpp"

#include <nanobind/stl/string_view.h>

#include <array>
#include <tuple>
#include <vector>

#include "bindings/checked_views.hpp"
#include "bindings/record.hpp"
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

// The outputs, the inputs and the other arguments of an operator.
class Arguments {
 public:
  Arguments(const CheckedViews& views, const nb::tuple& values)
      : views_(views), values_(items_of(values)) {}

  [[nodiscard]] nb::handle operator[](size_t index) const {
    require(index < values_.size(), "expected more than ", values_.size(), " arguments");
    return values_[index];
  }
  [[nodiscard]] Tensor view(size_t index, const char* name, Use use = Use::read) const {
    return views_.of((*this)[index], name, use);
  }
  [[nodiscard]] bool flag(size_t index) const {
    return static_cast<bool>(nb::bool_((*this)[index]));
  }

 private:
  const CheckedViews& views_;
  std::span<PyObject* const> values_;
};

// It tells autograd about the first `written` arguments, with no gap for Ctrl-C.
template <class Operator>
nb::object python_function(Operator function) {
  return nb::cpp_function([=](const CheckedViews& views, const nb::tuple& values, size_t written) {
    const Arguments given(views, values);
    function(given);
    const std::array<nb::handle, 2> outputs{given[0], given[1]};
    mark_written(std::span(outputs).first(std::min(written, outputs.size())));
  });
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

  return python_function([=](const Arguments& given) {
    size_t next = 0;
    const auto read = [&]<class T>(T& value) {
      const size_t i = next++;
      if constexpr (std::is_same_v<T, Tensor>) {
        value = given.view(i, names[i], i < outputs ? Use::write : Use::read);
      } else if constexpr (std::is_same_v<T, int64_t>) {
        value = integer_of(given[i], names[i]);
      } else if constexpr (std::is_same_v<T, bool>) {
        value = given.flag(i);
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

cambricon::detail::Views cambricon_views(const Arguments& given) {
  const cambricon::detail::Views views{given.view(0, "output", Use::write), given.view(1, "input"),
                                       given.view(2, "sin_cache"), given.view(3, "cos_cache"),
                                       given.view(4, "position_ids")};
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

void cambricon_rotary(const Arguments& given) {
  auto views = cambricon_views(given);
  views.cu_seq_lens = given.view(5, "cu_seqlens");
  const bool interleaved = given.flag(6);
  const bool discrete = given.flag(7);
  const bool dynamic_ntk = given.flag(8);
  const bool packed = is_given(views.cu_seq_lens);
  require(packed == (views.input.ndim == 3),
          "cu_seqlens must be given exactly when input is [total, heads, d], but input has shape ",
          ShapeOf{views.input});
  const int64_t longest = integer_of(given[9], "max_seqlen");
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
  run(problem, given[1]);
}

void cambricon_glm6b_rotary(const Arguments& given) {
  auto views = cambricon_views(given);
  shaped(views.cos, "cos_cache", {kAny, views.input.shape[views.input.ndim - 1] / 2},
         "[rows, head_size / 2]");
  views.seq_offsets = per_token(views.seq_offsets, views.input, 1);
  run(cambricon::detail::glm6b_rotary(views, given.flag(5)), given[1]);
}

// ---- Ascend ----

// It works in place, so the inputs repeat the outputs.
void ascend_rotary_pos_emb(const Arguments& given) {
  const nb::handle rotary_mode = given[7];
  require<ROPEKIT_INVALID_TYPE>(nb::isinstance<nb::str>(rotary_mode),
                                "rotary_mode must be a str, but got ",
                                Py_TYPE(rotary_mode.ptr())->tp_name);
  run(ascend::detail::rotary_pos_emb(given.view(0, "q", Use::write), given.view(1, "k", Use::write),
                                     given.view(4, "cos"), given.view(5, "sin"),
                                     integer_of(given[6], "layout"),
                                     nb::cast<std::string_view>(rotary_mode)),
      given[0]);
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

void ascend_muls(const Arguments& given) {
  const Tensor input = given.view(1, "x");
  const auto factor = static_cast<float>(real_of(given[2], "scalar"));
  const Tensor output = given.view(0, "out", Use::write);
  run_beside(given[1], input.device,
             [&](Stream stream) { ascend::muls(input, factor, output, stream); });
}

}  // namespace

void bind_compat(nb::module_& module) {
  module.attr("aiter") = aiter_functions();
  module.attr("cambricon_rotary") = python_function(cambricon_rotary);
  module.attr("cambricon_glm6b_rotary") = python_function(cambricon_glm6b_rotary);
  module.attr("ascend_rotary_pos_emb") = python_function(ascend_rotary_pos_emb);
  module.attr("ascend_muls") = python_function(ascend_muls);
  module.def("ascend_rope_fused", ascend_rope_fused);
  module.def("ascend_rope_manual", ascend_rope_manual);
}

}  // namespace ropekit::python
