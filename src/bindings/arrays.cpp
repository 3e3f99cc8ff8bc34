#include "bindings/arrays.hpp"

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "bindings/dlpack.hpp"
#include "core/error.hpp"
#include "core/tensors.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

enum class Framework { numpy, torch, cupy };

struct ArrayType {
  PyTypeObject* type;  // holds a reference for good
  Framework framework;
  const dlpack::ExchangeApi* exchange;
};

std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

// An attribute name that is interned once and never freed.
nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// A framework that the caller has not imported cannot have made the array.
bool is_instance(nb::handle array, const char* module, const char* class_name) {
  const nb::handle loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  return loaded.is_valid() && nb::hasattr(loaded, class_name) &&
         nb::isinstance(array, loaded.attr(class_name));
}

const dlpack::ExchangeApi* exchange_api_of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api != nullptr && api->major != dlpack::kMajorVersion) api = api->previous;
  return api != nullptr && api->borrow != nullptr ? api : nullptr;
}

ArrayType type_of(nb::handle array, const char* name) {
  static std::vector<ArrayType> known;  // guarded by the GIL
  for (const ArrayType& entry : known) {
    if (entry.type == Py_TYPE(array.ptr())) return entry;
  }
  ArrayType entry{Py_TYPE(array.ptr()), Framework::numpy, nullptr};
  if (is_instance(array, "torch", "Tensor")) {
    entry.framework = Framework::torch;
    entry.exchange = exchange_api_of(array.type());
  } else if (is_instance(array, "cupy", "ndarray")) {
    entry.framework = Framework::cupy;
  } else {
    core::require_type(is_instance(array, "numpy", "ndarray"), name,
                       " must be a NumPy, PyTorch or CuPy array, but got ", entry.type->tp_name);
  }
  array.type().inc_ref();
  return known.emplace_back(entry);
}

[[noreturn]] void refuse_dtype(nb::handle array, const char* name) {
  core::fail(ROPEKIT_INVALID_TYPE, name, " has the type ", text_of(array.attr("dtype")),
             ", but ropekit takes float32, float16, bfloat16 or float64 data, and int32 or int64 ",
             "indices, in the machine's byte order");
}

int32_t numpy_dtype_of(nb::handle array, const char* name) {
  static const nb::handle kDtype = interned("dtype");
  static const nb::handle codes = PyDict_New();
  const nb::object dtype = array.attr(kDtype);
  if (const nb::handle code = PyDict_GetItem(codes.ptr(), dtype.ptr())) {
    return nb::cast<int32_t>(code);
  }
  // A type in a foreign byte order prints as ">f4", so it matches no name.
  const std::string spelled = text_of(dtype);
  for (int32_t code = ROPEKIT_FLOAT32; core::element_bytes(code) != 0; ++code) {
    if (spelled != core::dtype_name(code)) continue;
    codes[dtype] = code;
    return code;
  }
  refuse_dtype(array, name);
}

int32_t dlpack_dtype_of(const dlpack::Tensor& tensor) {
  const auto is = [&](uint8_t code, uint8_t bits) {
    return tensor.type_code == code && tensor.type_bits == bits && tensor.type_lanes == 1;
  };
  if (is(dlpack::kBfloat, 16)) return ROPEKIT_BFLOAT16;
  if (is(dlpack::kInt, 64)) return ROPEKIT_INT64;
  if (is(dlpack::kFloat, 32)) return ROPEKIT_FLOAT32;
  if (is(dlpack::kFloat, 16)) return ROPEKIT_FLOAT16;
  if (is(dlpack::kFloat, 64)) return ROPEKIT_FLOAT64;
  if (is(dlpack::kInt, 32)) return ROPEKIT_INT32;
  if (is(dlpack::kInt, 16)) return ROPEKIT_INT16;
  if (is(dlpack::kFloat8E4M3Fn, 8)) return ROPEKIT_FLOAT8_E4M3;
  if (is(dlpack::kFloat8E5M2, 8)) return ROPEKIT_FLOAT8_E5M2;
  if (is(dlpack::kComplex, 32)) return ROPEKIT_COMPLEX32;
  if (is(dlpack::kComplex, 64)) return ROPEKIT_COMPLEX64;
  return ROPEKIT_NO_DTYPE;
}

void set_rank(Tensor& view, int64_t ndim, const char* name) {
  core::require(ndim <= ROPEKIT_MAX_DIMS, name, " must have at most ", ROPEKIT_MAX_DIMS,
                " dimensions, but has ", ndim);
  view.ndim = static_cast<int32_t>(ndim);
}

void set_dimension(Tensor& view, int dim, int64_t size, int64_t byte_stride, const char* name) {
  const int64_t bytes = core::element_bytes(view.dtype);
  core::require(size <= 1 || byte_stride % bytes == 0, name, " must have strides of whole ", bytes,
                "-byte elements, but one is ", byte_stride, " bytes");
  view.shape[dim] = size;
  view.strides[dim] = byte_stride / bytes;
}

// The buffer protocol has no format for bfloat16, so none is asked for.
Tensor numpy_view(nb::handle array, const char* name, Use use) {
  Tensor view;
  view.dtype = numpy_dtype_of(array, name);
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&buffer, PyBuffer_Release);
  core::require(use == Use::read || buffer.readonly == 0, name,
                " is written, but the array is read-only");
  view.data = buffer.buf;
  set_rank(view, buffer.ndim, name);
  for (int dim = 0; dim < view.ndim; ++dim) {
    set_dimension(view, dim, buffer.shape[dim], buffer.strides[dim], name);
  }
  return view;
}

Tensor cupy_view(nb::handle array, const char* name) {
  Tensor view;
  view.dtype = numpy_dtype_of(array, name);
  const nb::object memory = array.attr("data");
  view.data = PyLong_AsVoidPtr(nb::object(memory.attr("ptr")).ptr());
  view.device = cuda_device(nb::cast<int32_t>(memory.attr("device_id")));
  const nb::tuple shape = nb::cast<nb::tuple>(array.attr("shape"));
  const nb::tuple strides = nb::cast<nb::tuple>(array.attr("strides"));
  set_rank(view, static_cast<int64_t>(shape.size()), name);
  for (int dim = 0; dim < view.ndim; ++dim) {
    set_dimension(view, dim, nb::cast<int64_t>(shape[dim]), nb::cast<int64_t>(strides[dim]), name);
  }
  return view;
}

Tensor dlpack_view(const dlpack::Tensor& tensor, nb::handle array, const char* name) {
  const int32_t dtype = dlpack_dtype_of(tensor);
  if (dtype == ROPEKIT_NO_DTYPE) refuse_dtype(array, name);
  const bool on_cpu = tensor.device_type == dlpack::kCpu || tensor.device_type == dlpack::kCudaHost;
  if (!on_cpu && tensor.device_type != dlpack::kCuda) {
    core::fail(ROPEKIT_INVALID_VALUE, name, " must be on the CPU or an NVIDIA GPU, but is on ",
               text_of(array.attr("device")));
  }
  Tensor view = ropekit_dense(static_cast<char*>(tensor.data) + tensor.byte_offset, dtype,
                              tensor.ndim, tensor.shape);
  set_rank(view, tensor.ndim, name);
  if (tensor.strides != nullptr) std::copy_n(tensor.strides, tensor.ndim, view.strides);
  view.device = on_cpu ? cpu_device : cuda_device(tensor.device_id);
  return view;
}

// DLPack shows a tensor's memory, which for these is not its value.
void refuse_lazy_view(nb::handle array, const char* name, int32_t dtype) {
  static const nb::handle kIsNeg = interned("is_neg");
  const bool complex = dtype == ROPEKIT_COMPLEX32 || dtype == ROPEKIT_COMPLEX64;
  core::require(
      array.attr(kIsNeg)().is(Py_False) && (!complex || array.attr("is_conj")().is(Py_False)), name,
      " is a lazily negated or conjugated view; call resolve_neg() or resolve_conj()");
}

Tensor torch_view(nb::handle array, const char* name, const dlpack::ExchangeApi* exchange) {
  Tensor view;
  try {
    if (exchange != nullptr) {
      dlpack::Tensor tensor{};
      if (exchange->borrow(array.ptr(), &tensor) != 0) throw nb::python_error();
      view = dlpack_view(tensor, array, name);
    } else {
      // Unlike __dlpack__, this takes tensors that require a gradient, and waits for no stream.
      const nb::object capsule =
          nb::module_::import_("torch.utils.dlpack").attr("to_dlpack")(array);
      const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
      if (managed == nullptr) throw nb::python_error();
      view = dlpack_view(*static_cast<const dlpack::Tensor*>(managed), array, name);
    }
  } catch (const nb::python_error& error) {
    const std::string cause = text_of(error.value());
    core::fail(ROPEKIT_INVALID_TYPE, name,
               " must be a dense tensor with memory of its own, but has ", "layout ",
               text_of(array.attr("layout")), " and type ", text_of(array.attr("dtype")), " on ",
               text_of(array.attr("device")), ": ", cause.substr(0, cause.find('\n')));
  }
  refuse_lazy_view(array, name, view.dtype);
  return view;
}

void* current_stream(nb::handle array, int32_t device) {
  const ArrayType type = type_of(array, "the array");
  void* stream = nullptr;
  if (type.exchange != nullptr) {
    if (type.exchange->current_stream(dlpack::kCuda, device, &stream) != 0) {
      throw nb::python_error();
    }
    return stream;
  }
  const nb::object address =
      type.framework == Framework::torch
          ? nb::module_::import_("torch.cuda").attr("current_stream")(device).attr("cuda_stream")
          : nb::module_::import_("cupy.cuda").attr("get_current_stream")(device).attr("ptr");
  return PyLong_AsVoidPtr(address.ptr());
}

}  // namespace

Tensor view_of(nb::handle array, const char* name, Use use) {
  if (array.is_none()) return {};
  const ArrayType type = type_of(array, name);
  if (type.framework == Framework::torch) return torch_view(array, name, type.exchange);
  return type.framework == Framework::cupy ? cupy_view(array, name) : numpy_view(array, name, use);
}

Stream stream_of(nb::handle array, Device device) {
  if (device.type == ROPEKIT_CPU) return {};
  return {device, current_stream(array, device.index)};
}

bool has_length(nb::handle value) {
  return !PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr()) && nb::hasattr(value, "__len__");
}

int64_t integer_of(nb::handle value, const char* name) {
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  const bool failed = result == -1 && PyErr_Occurred() != nullptr;
  if (failed && PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
  if (failed) PyErr_Clear();
  core::require_type(!failed && !PyBool_Check(value.ptr()), name, " must be an int, but got ",
                     Py_TYPE(value.ptr())->tp_name);
  if (overflow != 0) {
    core::fail(ROPEKIT_INVALID_VALUE, name, " must fit in 64 bits, but got ", text_of(value));
  }
  return result;
}

double real_of(nb::handle value, const char* name) {
  // An array could hide a wait for the GPU.
  const bool number = PyNumber_Check(value.ptr()) != 0 && !PyBool_Check(value.ptr()) &&
                      !PyComplex_Check(value.ptr()) && !has_length(value);
  core::require_type(number, name, " must be a number on the host, but got ",
                     Py_TYPE(value.ptr())->tp_name);
  const double result = PyFloat_AsDouble(value.ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return result;
}

}  // namespace ropekit::python
