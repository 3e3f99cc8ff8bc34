#include "bindings/routes.hpp"

#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <array>

#include "bindings/arrays.hpp"
#include "bindings/calls.hpp"
#include "bindings/names.hpp"
#include "bindings/record.hpp"
#include "bindings/torch.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

enum Route : int { kDirect, kAutograd, kOps };

// For messages.
const char* field_name(size_t index) {
  return PyUnicode_AsUTF8(items_of(imported<"ropekit._call", "FIELDS">())[index]);
}

Route route_of(std::span<PyObject* const> values, bool are_fields, CheckedViews& views) {
  bool has_tensor = false;
  bool has_other_array = false;
  bool records_gradients = false;
  bool needs_gradient = false;
  for (size_t index = 0; index < values.size(); ++index) {
    const nb::handle value = values[index];
    if (value.is_none()) continue;
    const Kind kind = kind_of(value);
    if (kind == Kind::torch_subclass) return kOps;
    if (kind != Kind::torch) {
      has_other_array |= kind != Kind::not_an_array;
      continue;
    }
    if (!has_tensor) {
      if (torch::intercepts_calls()) return kOps;
      has_tensor = true;
      records_gradients = torch::is_grad_enabled();
    }
    if (views.find(value) != nullptr) continue;
    const char* name = are_fields ? field_name(index) : "an argument";
    ropekit_tensor& view = views.add(value);
    if (!try_view(value, name, view) || !torch::value_is_in_memory(value, view, name)) {
      return kOps;
    }
    needs_gradient = needs_gradient || (records_gradients && torch::requires_grad(value, view));
  }
  if (!needs_gradient) return kDirect;
  // Autograd can save only tensors, and the ops' route converts the other arrays.
  return has_other_array ? kOps : kAutograd;
}

// Whether the backward pass is just the adjoint call: there are no stages, and q and k need a
// gradient, which nothing else does.
bool is_linear(const Record& record, const CheckedViews& views) {
  const auto is_learned = [&](nb::handle value) {
    const ropekit_tensor* view = views.find(value);
    return view != nullptr && torch::requires_grad(value, *view);
  };
  const auto is_unset = [](nb::handle value) { return value.is_none() || value.is(Py_False); };
  const std::array stages{record.get<"inplace">(),         record.get<"q_out">(),
                          record.get<"k_cache">(),         record.get<"q_weight">(),
                          record.get<"k_weight">(),        record.get<"q_without_weight">(),
                          record.get<"k_without_weight">()};
  const std::array of_angles{record.get<"positions">(), record.get<"cos">(), record.get<"sin">(),
                             record.get<"angles">()};
  return std::ranges::all_of(stages, is_unset) && PyBool_Check(record.get<"adjoint">().ptr()) &&
         is_learned(record.get<"q">()) && (!record.has<"k">() || is_learned(record.get<"k">())) &&
         std::ranges::none_of(of_angles, is_learned);
}

// Runs the call, and gives autograd its results and its adjoint.
nb::object rotate_linear(const Record& record, const CheckedViews& views) {
  const nb::object results = rotate(record, views);
  Record adjoint(record.given());
  adjoint.set<"adjoint">(record.get<"adjoint">().is(Py_True) ? Py_False : Py_True);
  // Autograd saves `offsets` as a tensor.
  const nb::handle offsets = record.get<"offsets">();
  nb::object offset;
  if (!offsets.is_none() && views.find(offsets) == nullptr) {
    offset = nb::int_(integer_of(offsets, "offsets")) + record.get<"offset">();
    adjoint.set<"offset">(offset);
    adjoint.set<"offsets">(Py_None);
  }
  return imported<"ropekit._torch.autograd", "record_linear">()(
      record.get<"q">(), record.get<"k">(), adjoint.tuple(), results);
}

bool is_array(nb::handle value) { return kind_of(value) != Kind::not_an_array; }

// A Norm's or a Store's attributes have the names of the record's fields. None is "not given".
void copy_attributes(Record& record, nb::handle stage) {
  const auto attributes = nb::borrow<nb::dict>(attribute<"__dict__">(stage));
  for (const auto [name, value] : attributes) {
    if (!value.is_none()) record.set(name, value);
  }
}

// Turns a weight of 1 into its flag. Returns whether what remains is an array or None.
template <Name kWeight, Name kWithoutWeight>
bool complete_weight(Record& record) {
  const nb::handle weight = record.get<kWeight>();
  if (weight.is_none() || is_array(weight)) return true;
  if (!PyLong_CheckExact(weight.ptr()) || !weight.equal(nb::int_(1))) return false;
  record.set<kWeight>(Py_None);
  record.set<kWithoutWeight>(Py_True);
  return true;
}

bool complete_norm(Record& record, nb::handle norm) {
  if (!norm.type().is(imported<"ropekit._stages", "Norm">())) return false;
  copy_attributes(record, norm);
  return (record.has<"q_weight">() || record.has<"k_weight">()) &&
         complete_weight<"q_weight", "q_without_weight">(record) &&
         complete_weight<"k_weight", "k_without_weight">(record) &&
         !(record.has<"over">() &&
           record.get<"over">().equal(imported<"ropekit._stages", "BY_SHAPE">()));
}

// For an argument in the form of the result: one value, or with k a pair.
template <Name kOfQ, Name kOfK>
bool complete_pair(Record& record, nb::handle value) {
  if (!record.has<"k">()) {
    record.set<kOfQ>(value);
    return PyFloat_Check(value.ptr()) || is_array(value);
  }
  if (!PyTuple_CheckExact(value.ptr()) || items_of(value).size() != 2) return false;
  record.set<kOfQ>(items_of(value)[0]);
  record.set<kOfK>(items_of(value)[1]);
  return record.has<kOfQ>() && record.has<kOfK>();
}

// The arguments of a public call that are no fields of its record.
struct Stages {
  static constexpr size_t kCount = 4;
  nb::handle out, out_scale, norm, store;
};

// Adds them in their usual forms. For any other form, and for every mistake, it returns false and
// ropekit._routes.complete has the last word.
bool complete_quickly(Record& record, const Stages& stages) {
  const auto& [out, out_scale, norm, store] = stages;
  if (!store.is_none()) {
    if (!store.type().is(imported<"ropekit._stages", "Store">())) return false;
    copy_attributes(record, store);
    if (!record.has<"k_cache">()) return false;
  } else if (!record.has<"layout">() && !record.has<"positions">() && !record.has<"cu_seqlens">()) {
    return false;
  }
  if (!norm.is_none() && !complete_norm(record, norm)) return false;
  if (out.is_none()) return out_scale.is_none();
  return record.get<"inplace">().is(Py_False) && complete_pair<"q_out", "k_out">(record, out) &&
         (out_scale.is_none() || complete_pair<"q_out_scale", "k_out_scale">(record, out_scale));
}

// `apply` and a Rope's call. It takes the Stages, and then the leading fields of a Call.
nb::object call(std::span<PyObject* const> arguments) {
  core::require_type(arguments.size() > Stages::kCount, "expected the stages and q");
  const Stages stages{arguments[0], arguments[1], arguments[2], arguments[3]};
  const auto leading = arguments.subspan(Stages::kCount);
  Record record(leading);
  if (!complete_quickly(record, stages)) {
    record = Record(imported<"ropekit._routes", "complete">()(
        Record(leading).tuple(), stages.out, stages.out_scale, stages.norm, stages.store));
  }
  const nb::object results = dispatch(record);
  return record.has<"k">() ? results : nb::object(results[0]);
}

// In CPython's own calling convention, since nanobind is slow with this many arguments.
PyObject* fast_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return call({arguments, static_cast<size_t>(count)}).release().ptr();
  } catch (...) {
    // A bound function that throws it again gets nanobind's translation to a Python error.
    const std::exception_ptr thrown = std::current_exception();
    return PyObject_CallNoArgs(nb::cpp_function([&] { std::rethrow_exception(thrown); }).ptr());
  }
}

}  // namespace

nb::object dispatch(const Record& record) {
  CheckedViews views;
  switch (route_of(record.given(), true, views)) {
    case kDirect: return rotate(record, views);
    case kAutograd:
      if (is_linear(record, views)) return rotate_linear(record, views);
      return imported<"ropekit._torch.autograd", "rotate">()(record.tuple());
    default: return imported<"ropekit._torch.routes", "rotate_eagerly_by_ops">()(record.tuple());
  }
}

void bind_routes(nb::module_& module) {
  module.attr("DIRECT") = static_cast<int>(kDirect);
  module.attr("OPS") = static_cast<int>(kOps);
  module.def("route_of", [](const nb::tuple& values) -> int {
    CheckedViews views;
    return route_of(items_of(values), !PyTuple_CheckExact(values.ptr()), views);
  });
  const nb::class_<CheckedViews> checked_views(module, "CheckedViews");
  module.def("direct_views", [](const nb::tuple& values) -> std::unique_ptr<CheckedViews> {
    auto views = std::make_unique<CheckedViews>();
    return route_of(items_of(values), false, *views) == kDirect ? std::move(views) : nullptr;
  });
  module.def("dispatch", [](nb::handle fields) { return dispatch(Record(fields)); });
  static PyMethodDef definition{
      "call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fast_call)), METH_FASTCALL,
      nullptr};
  module.attr("call") = checked(PyCFunction_New(&definition, nullptr));
}

}  // namespace ropekit::python
