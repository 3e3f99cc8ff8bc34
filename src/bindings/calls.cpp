// Turns Python arguments into the C ABI's structs. _direct.py gives the tuples' fields.
#include "bindings/calls.hpp"

#include <array>

#include "bindings/arrays.hpp"
#include "core/error.hpp"
#include "ropekit/ropekit.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

using detail::throw_if_failed;

// The C ABI reads 0 as "not given", so Python's own 0 must not reach it.
int64_t positive_of(nb::handle value, const char* name, int64_t most = INT64_MAX) {
  if (value.is_none()) return 0;
  const int64_t result = integer_of(value, name);
  core::require(result > 0 && result <= most, name, " must be positive",
                result > 0 ? " and below 2^31" : "", ", but got ", result);
  return result;
}

template <size_t kCount>
int32_t choice_of(nb::handle value, const char* name,
                  const std::array<const char*, kCount>& choices) {
  const bool is_text = PyUnicode_Check(value.ptr());
  for (size_t index = 0; is_text && index < kCount; ++index) {
    if (PyUnicode_CompareWithASCIIString(value.ptr(), choices[index]) == 0) {
      return static_cast<int32_t>(index);
    }
  }
  std::string listed;
  for (const char* choice : choices) {
    listed += (listed.empty() ? "'" : ", '") + std::string(choice) + "'";
  }
  core::fail(is_text ? ROPEKIT_INVALID_VALUE : ROPEKIT_INVALID_TYPE, name, " must be one of ",
             listed, ", but got ", nb::repr(value).c_str());
}

// An argument that is one int, or an array of them.
void read_int_or_array(nb::handle value, const char* name, int64_t& scalar, ropekit_tensor& array) {
  if (value.is_none()) return;
  if (has_length(value)) {
    array = view_of(value, name);
  } else {
    scalar = integer_of(value, name);
  }
}

// A _core.Rope, or the tuple that describes the caller's tables.
class Angles {
 public:
  explicit Angles(nb::handle source) {
    if (!nb::isinstance<nb::tuple>(source)) {
      rope_ = nb::cast<const Rope&>(source).handle();
      return;
    }
    const auto fields = nb::borrow<nb::tuple>(source);
    tables_ = {
        .struct_size = sizeof tables_,
        .cos = view_of(fields[0], "cos"),
        .sin = view_of(fields[1], "sin"),
        .angles = view_of(fields[2], "angles"),
        .window = {.pairing = choice_of(fields[3], "pairing",
                                        std::array{"half", "interleaved", "interleaved_to_half"}),
                   .blocks = static_cast<int32_t>(positive_of(fields[6], "blocks", INT32_MAX)),
                   .rotary_dim = positive_of(fields[4], "rotary_dim"),
                   .rotary_offset = integer_of(fields[5], "rotary_offset")},
        .rounding = choice_of(fields[7], "rounding", std::array{"once", "eager"})};
  }

  [[nodiscard]] const ropekit_rope* rope() const { return rope_; }
  [[nodiscard]] const ropekit_tables* tables() const {
    return rope_ == nullptr ? &tables_ : nullptr;
  }

 private:
  const ropekit_rope* rope_ = nullptr;
  ropekit_tables tables_;
};

ropekit_call call_of(nb::handle q, nb::handle k, Use use, const nb::tuple& placement) {
  core::require_type(!q.is_none(), "q must be a NumPy, PyTorch or CuPy array, but got None");
  ropekit_call call{.struct_size = sizeof call,
                    .q = view_of(q, "q", use),
                    .k = view_of(k, "k", use),
                    .positions = view_of(placement[1], "positions"),
                    .cu_seqlens = view_of(placement[3], "cu_seqlens"),
                    .seq_len = positive_of(placement[4], "seq_len")};
  if (!placement[0].is_none()) {
    call.layout =
        ROPEKIT_BSHD + choice_of(placement[0], "layout", std::array{"bshd", "sbhd", "bhsd", "thd"});
  }
  read_int_or_array(placement[2], "offsets", call.offset, call.offsets);
  return call;
}

ropekit_norm norm_of(nb::handle norm) {
  return {.struct_size = sizeof(ropekit_norm),
          .q_weight = view_of(norm.attr("q_weight"), "q_weight"),
          .k_weight = view_of(norm.attr("k_weight"), "k_weight"),
          .eps = real_of(norm.attr("eps"), "eps"),
          .weight_offset = real_of(norm.attr("weight_offset"), "weight_offset")};
}

ropekit_store store_of(nb::handle store) {
  const auto scale = [&](const char* name) {
    const nb::object value = store.attr(name);
    return value.is_none() ? 1.0 : real_of(value, name);
  };
  core::require(!store.attr("v").is_none() || store.attr("v_scale").is_none(),
                "v_scale needs v, which was not given");
  return {.struct_size = sizeof(ropekit_store),
          .k_cache = view_of(store.attr("k_cache"), "k_cache", Use::write),
          .slots = view_of(store.attr("slots"), "slots"),
          .v = view_of(store.attr("v"), "v"),
          .v_cache = view_of(store.attr("v_cache"), "v_cache", Use::write),
          .k_scale = scale("k_scale"),
          .v_scale = scale("v_scale")};
}

template <class Function>
void without_gil(const Function& function) {
  const nb::gil_scoped_release released;
  throw_if_failed(function());
}

void rotate(nb::handle source, nb::handle q, nb::handle k, nb::handle q_out, nb::handle k_out,
            const nb::tuple& placement, bool adjoint, nb::handle norm, nb::handle store) {
  const Angles angles(source);
  ropekit_call call = call_of(q, k, q_out.is_none() ? Use::write : Use::read, placement);
  call.q_out = view_of(q_out, "q's out", Use::write);
  call.k_out = view_of(k_out, "k's out", Use::write);
  call.flags = adjoint ? ROPEKIT_ADJOINT : 0;
  ropekit_norm norm_fields;
  ropekit_store store_fields;
  if (!norm.is_none()) call.norm = &(norm_fields = norm_of(norm));
  if (!store.is_none()) call.store = &(store_fields = store_of(store));
  call.stream = stream_of(q, call.q.device).handle;
  without_gil([&] {
    return angles.rope() != nullptr ? ropekit_rope_apply(angles.rope(), &call)
                                    : ropekit_apply(angles.tables(), &call);
  });
}

size_t workspace_bytes(nb::handle q, nb::handle k, const nb::tuple& placement) {
  return norm_backward_workspace(call_of(q, k, Use::read, placement));
}

void backward(nb::handle source, nb::handle q, nb::handle k, const nb::tuple& placement,
              nb::handle norm, const nb::tuple& arrays, nb::handle workspace) {
  const Angles angles(source);
  const ropekit_norm norm_fields = norm_of(norm);
  ropekit_call call = call_of(q, k, Use::read, placement);
  call.norm = &norm_fields;
  call.stream = stream_of(q, call.q.device).handle;
  const Tensor scratch = view_of(workspace, "workspace", Use::write);
  core::require(scratch.dtype == ROPEKIT_FLOAT32 && scratch.ndim == 1 &&
                    (scratch.shape[0] <= 1 || scratch.strides[0] == 1) &&
                    scratch.device.type == call.q.device.type &&
                    scratch.device.index == call.q.device.index,
                "workspace must be a dense float32 vector on the device of q");
  const ropekit_gradients gradients{
      .struct_size = sizeof gradients,
      .q_out_grad = view_of(arrays[0], "q_out_grad"),
      .k_out_grad = view_of(arrays[1], "k_out_grad"),
      .q_grad = view_of(arrays[2], "q_grad", Use::write),
      .k_grad = view_of(arrays[3], "k_grad", Use::write),
      .q_weight_grad = view_of(arrays[4], "q_weight_grad", Use::write),
      .k_weight_grad = view_of(arrays[5], "k_weight_grad", Use::write),
      .workspace = scratch.data,
      .workspace_bytes = static_cast<size_t>(scratch.shape[0]) * sizeof(float)};
  without_gil(
      [&] { return ropekit_norm_backward(angles.rope(), angles.tables(), &call, &gradients); });
}

void shift_keys(const Rope& rope, nb::handle k_cache, nb::handle slots, nb::handle delta,
                nb::handle seq_len) {
  ropekit_shift shift{.struct_size = sizeof shift,
                      .k_cache = view_of(k_cache, "k_cache", Use::write),
                      .slots = view_of(slots, "slots"),
                      .seq_len = positive_of(seq_len, "seq_len")};
  core::require_type(!delta.is_none(), "delta must be an int or an array, but got None");
  read_int_or_array(delta, "delta", shift.delta, shift.deltas);
  shift.stream = stream_of(k_cache, shift.k_cache.device).handle;
  without_gil([&] { return ropekit_rope_shift(rope.handle(), &shift); });
}

void fill_tables(const Rope& rope, nb::handle positions, nb::handle cos, nb::handle sin,
                 nb::handle seq_len) {
  const Tensor at = view_of(positions, "positions");
  const Tensor cos_view = view_of(cos, "dtype", Use::write);
  const Tensor sin_view = view_of(sin, "dtype", Use::write);
  const int64_t length = positive_of(seq_len, "seq_len");
  void* stream = stream_of(positions, at.device).handle;
  without_gil([&] {
    return ropekit_rope_tables(rope.handle(), &at, length, &cos_view, &sin_view, stream);
  });
}

}  // namespace

void bind_calls(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto some = nb::arg();
  module.def("rotate", rotate, some, any, any, any, any, some, some, any, any);
  module.def("norm_backward_workspace", workspace_bytes, some, any, some);
  module.def("norm_backward", backward, some, some, any, some, some, some, some);
  module.def("shift", shift_keys, some, any, any, any, any);
  module.def("tables", fill_tables, some, some, some, some, any);
}

}  // namespace ropekit::python
