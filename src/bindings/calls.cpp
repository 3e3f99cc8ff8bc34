// Turns a Python call into the C ABI's structs, allocates its results, and runs it.
#include "bindings/calls.hpp"

#include <array>

#include "bindings/arrays.hpp"
#include "bindings/names.hpp"
#include "bindings/record.hpp"
#include "core/error.hpp"
#include "core/projection.hpp"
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

// Reads a record's fields as the C ABI's types. An error names the field.
class Fields {
 public:
  explicit Fields(const Record& record, const CheckedViews* views = nullptr)
      : record_(record), views_(views) {}

  template <Name kName>
  [[nodiscard]] nb::handle get() const {
    return record_.get<kName>();
  }

  template <Name kName>
  [[nodiscard]] bool has() const {
    return record_.has<kName>();
  }

  template <Name kName>
  [[nodiscard]] bool flag() const {
    return !get<kName>().is(Py_False) && static_cast<bool>(nb::bool_(get<kName>()));
  }

  template <Name kName>
  [[nodiscard]] Tensor view(Use use = Use::read, const char* name = kName.text) const {
    if (!has<kName>()) return {};
    return views_ != nullptr ? views_->of(get<kName>(), name, use)
                             : view_of(get<kName>(), name, use);
  }

  template <Name kName>
  [[nodiscard]] double real() const {
    return real_of(get<kName>(), kName.text);
  }

  template <Name kName>
  [[nodiscard]] int64_t positive(int64_t most = INT64_MAX) const {
    return positive_of(get<kName>(), kName.text, most);
  }

  template <Name kName, class... Choices>
  [[nodiscard]] int32_t choice(Choices... choices) const {
    return choice_of(get<kName>(), kName.text, std::array{choices...});
  }

  // A scale is a number or an array. Either stays as it is unless it is given.
  template <Name kName>
  void read_scale(double& number, ropekit_tensor& array, const char* name = kName.text) const {
    if (!has<kName>()) return;
    if (has_length(get<kName>())) {
      array = view<kName>(Use::read, name);
      return;
    }
    number = real_of(get<kName>(), name);
    core::require(number != 0, name, " must be finite and not zero in float32, but got 0");
  }

 private:
  const Record& record_;
  const CheckedViews* views_;
};

// An argument that is one int, or an array of them. As in PyTorch, a 0-d array on the host may
// stand beside data on a GPU, and then counts as an int.
void read_int_or_array(nb::handle value, const char* name, Device device, int64_t& scalar,
                       ropekit_tensor& array) {
  if (has_length(value)) {
    const Tensor view = view_of(value, name);
    if (view.ndim > 0 || view.device.type != ROPEKIT_CPU || device.type == ROPEKIT_CPU) {
      array = view;
      return;
    }
  }
  core::require(!__builtin_add_overflow(scalar, integer_of(value, name), &scalar), name,
                " must fit in 64 bits");
}

// Repeats a 0-d array's value over a shape.
void broadcast(ropekit_tensor& array, std::span<const int64_t> shape) {
  array.ndim = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), array.shape);
  std::fill_n(array.strides, shape.size(), 0);
}

bool is_zero_dimensional(const ropekit_tensor& array) {
  return array.dtype != ROPEKIT_NO_DTYPE && array.ndim == 0;
}

// The core takes an offset for each sequence, or beside positions for each token.
void broadcast_offsets(ropekit_call& call) {
  const bool packed = call.layout == ROPEKIT_NO_LAYOUT
                          ? call.q.ndim == 3
                          : call.layout == ROPEKIT_THD || call.layout == ROPEKIT_HTD;
  if (call.positions.dtype != ROPEKIT_NO_DTYPE) {
    constexpr std::array<int64_t, 2> kOnes{1, 1};
    broadcast(call.offsets, std::span(kOnes).first(packed ? 1 : 2));
  } else if (packed) {
    const bool is_cut = call.cu_seqlens.ndim == 1 && call.cu_seqlens.shape[0] > 0;
    broadcast(call.offsets, std::array{is_cut ? call.cu_seqlens.shape[0] - 1 : 1});
  } else {
    broadcast(call.offsets, std::array{call.q.shape[call.layout == ROPEKIT_SBHD ? 1 : 0]});
  }
}

// In Python, 0 means no rotation and None the whole head.
int64_t rotary_dim_of(nb::handle value) {
  if (value.is_none()) return 0;
  const int64_t width = integer_of(value, "rotary_dim");
  core::require(width >= 0, "rotary_dim must be positive, or 0 for no rotation, but got ", width);
  return width == 0 ? int64_t{ROPEKIT_NO_ROTATION} : width;
}

// The call's Rope, or else its tables.
class Angles {
 public:
  explicit Angles(const Fields& record) {
    if (record.has<"rope">()) {
      rope_ = nb::cast<const Rope&>(attribute<"_native">(record.get<"rope">())).handle();
      return;
    }
    tables_ = {
        .struct_size = sizeof(ropekit_tables),
        .cos = record.view<"cos">(),
        .sin = record.view<"sin">(),
        .angles = record.view<"angles">(),
        .window = {.pairing =
                       record.choice<"pairing">("half", "interleaved", "interleaved_to_half"),
                   .blocks = static_cast<int32_t>(record.positive<"blocks">(INT32_MAX)),
                   .rotary_dim = rotary_dim_of(record.get<"rotary_dim">()),
                   .rotary_offset = integer_of(record.get<"rotary_offset">(), "rotary_offset")},
        .rounding = record.choice<"rounding">("once", "eager")};
  }

  [[nodiscard]] const ropekit_rope* rope() const { return rope_; }
  [[nodiscard]] const ropekit_tables* tables() const {
    return rope_ == nullptr ? &tables_ : nullptr;
  }

 private:
  const ropekit_rope* rope_ = nullptr;
  ropekit_tables tables_;
};

// The inputs and their positions.
ropekit_call call_of(const Fields& record, const Tensor& q, const Tensor& k) {
  core::require_type(record.has<"q">(), "q must be a NumPy, PyTorch or CuPy array, but got None");
  ropekit_call call{.struct_size = sizeof call,
                    .q = q,
                    .k = k,
                    .positions = record.view<"positions">(),
                    .offset = integer_of(record.get<"offset">(), "offsets"),
                    .cu_seqlens = record.view<"cu_seqlens">(),
                    .seq_len = record.positive<"seq_len">(),
                    .stream = stream_of(record.get<"q">(), q.device).handle};
  if (record.has<"layout">()) {
    call.layout =
        ROPEKIT_BSHD + record.choice<"layout">("bshd", "sbhd", "bhsd", "thd", "bsd", "htd");
  }
  if (record.has<"offsets">()) {
    read_int_or_array(record.get<"offsets">(), "offsets", q.device, call.offset, call.offsets);
    if (is_zero_dimensional(call.offsets)) broadcast_offsets(call);
  }
  return call;
}

bool has_norm(const Fields& record) {
  return record.has<"q_weight">() || record.has<"k_weight">() ||
         record.flag<"q_without_weight">() || record.flag<"k_without_weight">();
}

ropekit_norm norm_of(const Fields& record) {
  const auto bit = [](bool is_set, uint64_t flag) { return is_set ? flag : 0; };
  return {.struct_size = sizeof(ropekit_norm),
          .q_weight = record.view<"q_weight">(),
          .k_weight = record.view<"k_weight">(),
          .eps = record.real<"eps">(),
          .weight_offset = record.real<"weight_offset">(),
          .over = record.has<"over">()
                      ? ROPEKIT_OVER_HEAD + record.choice<"over">("head", "heads", "unrotated")
                      : ROPEKIT_OVER_DEFAULT,
          .kind = record.choice<"kind">("rms", "layer"),
          .q_bias = record.view<"q_bias">(),
          .k_bias = record.view<"k_bias">(),
          .flags = bit(record.flag<"after">(), ROPEKIT_NORM_AFTER) |
                   bit(record.flag<"q_without_weight">(), ROPEKIT_NORM_Q_WITHOUT_WEIGHT) |
                   bit(record.flag<"k_without_weight">(), ROPEKIT_NORM_K_WITHOUT_WEIGHT) |
                   bit(record.flag<"round_before_weight">(), ROPEKIT_NORM_ROUND_BEFORE_WEIGHT) |
                   bit(record.flag<"round_between">(), ROPEKIT_NORM_ROUND_BETWEEN)};
}

ropekit_store store_of(const Fields& record) {
  core::require(record.has<"v">() || record.has<"v_cache">() || !record.has<"v_scale">(),
                "v_scale needs v, which was not given");
  ropekit_store store{.struct_size = sizeof(ropekit_store),
                      .k_cache = record.view<"k_cache">(Use::write),
                      .slots = record.view<"slots">(),
                      .v = record.view<"v">(),
                      .v_cache = record.view<"v_cache">(Use::write),
                      .k_scale = 1,
                      .v_scale = 1};
  record.read_scale<"k_scale">(store.k_scale, store.k_scales);
  record.read_scale<"v_scale">(store.v_scale, store.v_scales);
  return store;
}

// A new array like `array`, and its view; or None for None.
nb::object allocate_like(nb::handle array, const Tensor& view, const char* name,
                         ropekit_tensor& result_view) {
  if (array.is_none()) return nb::none();
  nb::object result = empty_like(array, view, name);
  result_view = unchecked_view_of(result, name, Use::write);
  return result;
}

// Scratch memory from the allocator of the array's library, which orders its reuse on the stream.
nb::object allocate_workspace(nb::handle beside, Device device, size_t bytes, void*& address) {
  if (bytes == 0) return nb::none();
  nb::object workspace = empty_floats(beside, device, static_cast<int64_t>((bytes + 3) / 4));
  address = unchecked_view_of(workspace, "workspace", Use::write).data;
  return workspace;
}

template <class Function>
void without_gil(const Function& function) {
  const nb::gil_scoped_release released;
  throw_if_failed(function());
}

nb::tuple backward(nb::handle fields, nb::handle q_out_grad, nb::handle k_out_grad,
                   const CheckedViews* views) {
  const Record call_record(fields);
  const Fields record(call_record, views);
  const auto view_of_grad = [&](nb::handle grad, const char* name) {
    return views != nullptr ? views->of(grad, name) : view_of(grad, name);
  };
  const Tensor q = record.view<"q">();
  const Tensor k = record.view<"k">();
  const Angles angles(record);
  const ropekit_norm norm = norm_of(record);
  ropekit_call call = call_of(record, q, k);
  call.norm = &norm;

  ropekit_gradients grads{.struct_size = sizeof grads,
                          .q_out_grad = view_of_grad(q_out_grad, "q_out_grad"),
                          .k_out_grad = view_of_grad(k_out_grad, "k_out_grad"),
                          .workspace_bytes = norm_backward_workspace(call)};
  const nb::object workspace =
      allocate_workspace(record.get<"q">(), q.device, grads.workspace_bytes, grads.workspace);
  nb::tuple results = nb::make_tuple(
      allocate_like(record.get<"q">(), q, "q", grads.q_grad),
      allocate_like(record.get<"q_weight">(), norm.q_weight, "q_weight", grads.q_weight_grad),
      allocate_like(record.get<"q_bias">(), norm.q_bias, "q_bias", grads.q_bias_grad),
      allocate_like(record.get<"k">(), k, "k", grads.k_grad),
      allocate_like(record.get<"k_weight">(), norm.k_weight, "k_weight", grads.k_weight_grad),
      allocate_like(record.get<"k_bias">(), norm.k_bias, "k_bias", grads.k_bias_grad));
  without_gil([&] { return ropekit_norm_backward(angles.rope(), angles.tables(), &call, &grads); });
  return results;
}

// The record has x in the place of q. Without `results`, this only asks. Returns whether it fuses.
bool project(nb::handle fields, nb::handle weight, nb::handle bias, int64_t q_heads,
             int64_t k_heads, nb::handle results) {
  const Record call_record(fields);
  const Fields record(call_record);
  const Tensor x = record.view<"q">(Use::read, "x");
  const Angles angles(record);
  ropekit_call call = call_of(record, x, {});
  call.q = {};
  call.layout = ROPEKIT_NO_LAYOUT;
  ropekit_norm norm;
  ropekit_store store;
  if (has_norm(record)) call.norm = &(norm = norm_of(record));
  if (record.has<"k_cache">()) call.store = &(store = store_of(record));
  ropekit_projection projection{.struct_size = sizeof projection,
                                .x = x,
                                .weight = view_of(weight, "weight"),
                                .bias = view_of(bias, "bias"),
                                .q_heads = q_heads,
                                .k_heads = k_heads};
  if (results.is_none()) {
    call.flags = ROPEKIT_VALIDATE_ONLY;
  } else {
    call.q_out = view_of(results[0], "q_out", Use::write);
    call.k_out = view_of(results[1], "k_out", Use::write);
    projection.v_out = view_of(results[2], "v_out", Use::write);
  }

  bool fused = false;
  without_gil([&] {
    const ropekit_status status = ropekit_rope_project(angles.rope(), &projection, &call);
    fused = status == ROPEKIT_OK;
    return status == ROPEKIT_NOT_FUSED ? ROPEKIT_OK : status;
  });
  if (fused && !results.is_none())
    mark_written(std::array{record.get<"k_cache">(), record.get<"v_cache">()});
  return fused;
}

void shift_keys(const Rope& rope, nb::handle k_cache, nb::handle slots, nb::handle delta,
                nb::handle seq_len) {
  ropekit_shift shift{.struct_size = sizeof shift,
                      .k_cache = view_of(k_cache, "k_cache", Use::write),
                      .slots = view_of(slots, "slots"),
                      .seq_len = positive_of(seq_len, "seq_len")};
  core::require_type(!delta.is_none(), "delta must be an int or an array, but got None");
  read_int_or_array(delta, "delta", shift.k_cache.device, shift.delta, shift.deltas);
  if (is_zero_dimensional(shift.deltas)) {
    broadcast(shift.deltas, std::span(shift.slots.shape).first(shift.slots.ndim));
  }
  shift.stream = stream_of(k_cache, shift.k_cache.device).handle;
  throw_if_failed(ropekit_rope_shift_workspace(&shift, &shift.workspace_bytes));
  const nb::object workspace =
      allocate_workspace(k_cache, shift.k_cache.device, shift.workspace_bytes, shift.workspace);
  without_gil([&] { return ropekit_rope_shift(rope.handle(), &shift); });
  mark_written(std::array{k_cache});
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

nb::object rotate(const Record& call_record, const CheckedViews& views) {
  const Fields record(call_record, &views);
  const bool inplace = record.flag<"inplace">();
  const Use use = inplace ? Use::write : Use::read;
  const Tensor q = record.view<"q">(use);
  const Tensor k = record.view<"k">(use);
  const Angles angles(record);
  ropekit_call call = call_of(record, q, k);
  call.flags = record.flag<"adjoint">() ? ROPEKIT_ADJOINT : 0;
  ropekit_norm norm;
  ropekit_store store;
  if (has_norm(record)) call.norm = &(norm = norm_of(record));
  if (record.has<"k_cache">()) call.store = &(store = store_of(record));

  const bool allocates = !inplace && !record.has<"q_out">();
  nb::object q_out = nb::borrow(inplace ? record.get<"q">() : record.get<"q_out">());
  nb::object k_out = nb::borrow(inplace ? record.get<"k">() : record.get<"k_out">());
  if (allocates) {
    q_out = allocate_like(record.get<"q">(), q, "q", call.q_out);
    k_out = allocate_like(record.get<"k">(), k, "k", call.k_out);
  } else if (!inplace) {
    call.q_out = record.view<"q_out">(Use::write, "q's out");
    call.k_out = record.view<"k_out">(Use::write, "k's out");
    record.read_scale<"q_out_scale">(call.q_out_scale, call.q_out_scales, "q's out_scale");
    record.read_scale<"k_out_scale">(call.k_out_scale, call.k_out_scales, "k's out_scale");
  }

  without_gil([&] {
    return angles.rope() != nullptr ? ropekit_rope_apply(angles.rope(), &call)
                                    : ropekit_apply(angles.tables(), &call);
  });
  const std::array<nb::handle, 4> written{record.get<"k_cache">(), record.get<"v_cache">(), q_out,
                                          k_out};
  mark_written(std::span(written).first(allocates ? 2 : 4));
  return checked(PyTuple_Pack(2, q_out.ptr(), k_out.ptr()));
}

void bind_calls(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto some = nb::arg();
  module.def("rotate", [](nb::handle call) {
    const CheckedViews none;
    return rotate(Record(call), none);
  });
  module.def("norm_backward", backward, some, some, any, nb::arg().none() = nb::none());
  module.def("project", project, some, some, any, some, some, any);
  module.attr("MIN_FUSED_TOKENS") = core::kMinFusedTokens;
  module.def("shift", shift_keys, some, any, any, any, any);
  module.def("tables", fill_tables, some, some, some, some, any);
}

}  // namespace ropekit::python
