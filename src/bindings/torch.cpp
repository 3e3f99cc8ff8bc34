#include "bindings/torch.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>

#include "bindings/names.hpp"
#include "core/error.hpp"
#include "core/tensors.hpp"

namespace nb = nanobind;

namespace ropekit::python::torch {
namespace {

template <Name kName>
nb::handle internal() {
  return imported<"ropekit._torch.internals", kName>();
}

bool is_true(const nb::object& value) { return PyObject_IsTrue(value.ptr()) != 0; }

nb::object call(nb::handle function) { return checked(PyObject_CallNoArgs(function.ptr())); }

// An attribute of the class Tensor. Using it saves a search for the name on each tensor.
template <Name kName>
PyObject* of_tensor_class() {
  static PyObject* found = nullptr;
  if (found == nullptr) found = attribute<kName>(imported<"torch", "Tensor">()).release().ptr();
  return found;
}

template <Name kMethod>
bool says(nb::handle tensor) {
  return checked(PyObject_CallOneArg(of_tensor_class<kMethod>(), tensor.ptr())).is(Py_True);
}

// Whether it is a lazily negated or conjugated view.
bool is_lazy(nb::handle tensor, const ropekit_tensor& view) {
  const bool complex = view.dtype == ROPEKIT_COMPLEX32 || view.dtype == ROPEKIT_COMPLEX64;
  return says<"is_neg">(tensor) || (complex && says<"is_conj">(tensor));
}

// A tensor whose storage has no memory gives its offset from null as its address.
bool storage_is_null(nb::handle tensor, const ropekit_tensor& view) {
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  constexpr uintptr_t kMaxOffsetBytes = uintptr_t{1} << 44;
  if (address >= kMaxOffsetBytes) return false;
  const auto offset = nb::cast<uintptr_t>(call_method<"storage_offset">(tensor));
  return address == offset * core::element_bytes(view.dtype);
}

bool has_elements(nb::handle tensor) { return is_true(call_method<"numel">(tensor)); }

void refuse_if_freed(nb::handle tensor, const char* name) {
  core::require(is_true(call_method<"nbytes">(call_method<"untyped_storage">(tensor))), name,
                " has no memory, since its storage was freed, as sharding and offloading do to a ",
                "parameter outside its module's call");
}

nb::tuple tuple_of(std::span<const int64_t> values) {
  auto result =
      nb::steal<nb::tuple>(checked(PyTuple_New(static_cast<Py_ssize_t>(values.size()))).release());
  for (size_t i = 0; i < values.size(); ++i) {
    PyTuple_SET_ITEM(result.ptr(), i, checked(PyLong_FromLongLong(values[i])).release().ptr());
  }
  return result;
}

// The dense tensor with the same order of dimensions in memory, if that order is clear.
std::optional<Tensor> dense_like(const Tensor& view) {
  Tensor dense = view;
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.shape[dim] == 0 || view.strides[dim] <= 0) return std::nullopt;
    dense.strides[dim] = 1;
    for (int other = 0; other < view.ndim; ++other) {
      if (other == dim || view.shape[other] == 1) continue;
      const bool tied = view.strides[other] == view.strides[dim];
      if (tied && view.shape[dim] > 1) return std::nullopt;
      if (view.strides[other] < view.strides[dim]) dense.strides[dim] *= view.shape[other];
    }
  }
  return dense;
}

nb::object dtype_of(const Tensor& view) {
  return imported<"sys", "modules">()["torch"].attr(core::dtype_name(view.dtype));
}

// The arguments of Inductor's allocators for a tensor like this one, or None if they are unclear.
// Making them takes half as long as allocating, and a model asks for the same few in every layer.
nb::object allocator_arguments(const Tensor& view) {
  struct Entry {
    ropekit_tensor view;
    PyObject* arguments;
  };
  static std::array<Entry, 8> recent;  // guarded by the GIL
  static size_t next = 0;
  for (const auto& [known, arguments] : recent) {
    if (known.dtype == view.dtype && known.ndim == view.ndim &&
        std::ranges::equal(known.shape, view.shape) &&
        std::ranges::equal(known.strides, view.strides)) {
      return nb::borrow(arguments);
    }
  }
  const std::optional<Tensor> dense = dense_like(view);
  if (!dense) return nb::none();
  const auto ndim = static_cast<size_t>(view.ndim);
  nb::object arguments = nb::make_tuple(tuple_of({dense->shape, ndim}),
                                        tuple_of({dense->strides, ndim}), dtype_of(view));
  const Entry added{view, arguments.inc_ref().ptr()};
  Py_XDECREF(std::exchange(recent[next++ % recent.size()], added).arguments);
  return arguments;
}

// Inductor's allocators skip the dispatcher, which takes half of empty_like's time. They know only
// the current device.
nb::handle fast_allocator(Device device) {
  if (device.type == ROPEKIT_CPU) return internal<"empty_strided_cpu">();
  const bool is_current =
      nb::cast<int32_t>(call(internal<"current_cuda_device">())) == device.index;
  return is_current ? internal<"empty_strided_cuda">() : nb::handle(Py_None);
}

}  // namespace

bool intercepts_calls() {
  for (const nb::handle is_active : nb::borrow<nb::tuple>(internal<"INTERCEPTORS">())) {
    if (is_true(call(is_active))) return true;
  }
  return nb::cast<int64_t>(call(internal<"dual_level">())) >= 0;
}

bool is_grad_enabled() { return is_true(call(imported<"torch", "is_grad_enabled">())); }

bool requires_grad(nb::handle tensor, const ropekit_tensor& view) {
  if (view.dtype == ROPEKIT_INT64 || view.dtype == ROPEKIT_INT32) return false;
  PyObject* property = of_tensor_class<"requires_grad">();
  return checked(Py_TYPE(property)->tp_descr_get(property, tensor.ptr(), nullptr)).is(Py_True);
}

bool is_ordinary_class(nb::handle type) {
  return type.is(imported<"torch", "Tensor">()) || type.is(imported<"torch.nn", "Parameter">());
}

bool value_is_in_memory(nb::handle tensor, const ropekit_tensor& view, const char* name) {
  if (!storage_is_null(tensor, view)) return !is_lazy(tensor, view);
  if (!has_elements(tensor)) return true;
  refuse_if_freed(tensor, name);
  return false;
}

void require_value_in_memory(nb::handle tensor, const Tensor& view, const char* name) {
  if (storage_is_null(tensor, view) && has_elements(tensor)) {
    if (is_ordinary_class(tensor.type())) refuse_if_freed(tensor, name);
    refuse_without_memory(tensor, name);
  }
  core::require(!is_lazy(tensor, view), name,
                " is a lazily negated or conjugated view; call resolve_neg() or resolve_conj()");
}

void refuse_without_memory(nb::handle tensor, const char* name) {
  imported<"ropekit._torch.arguments", "refuse_nested">()(tensor, name);
  core::fail(ROPEKIT_INVALID_TYPE, name,
             " must be a dense tensor with memory of its own, but is a ",
             Py_TYPE(tensor.ptr())->tp_name, " with layout ", text_of(tensor.attr("layout")),
             " and type ", text_of(tensor.attr("dtype")), " on ", text_of(tensor.attr("device")));
}

nb::object quick_empty_like(const Tensor& view) {
  const nb::object arguments = allocator_arguments(view);
  const nb::handle allocate = fast_allocator(view.device);
  if (arguments.is_none() || allocate.is_none()) return {};
  return checked(PyObject_Call(allocate.ptr(), arguments.ptr(), nullptr));
}

void increment_versions(nb::handle tensors) {
  checked(PyObject_CallOneArg(internal<"increment_versions">().ptr(), tensors.ptr()));
}

}  // namespace ropekit::python::torch
