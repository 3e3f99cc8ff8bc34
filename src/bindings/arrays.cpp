#include "bindings/arrays.hpp"

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "bindings/dlpack.hpp"
#include "bindings/names.hpp"
#include "bindings/torch.hpp"
#include "core/error.hpp"
#include "core/tensors.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

struct ArrayType {
  PyTypeObject* type;  // holds a reference for good
  Kind kind;
  const dlpack::ExchangeApi* exchange;
};

bool is_torch(Kind kind) { return kind == Kind::torch || kind == Kind::torch_subclass; }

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

Kind classify(nb::handle value) {
  if (is_instance(value, "torch", "Tensor")) {
    imported<"ropekit._routes", "torch_routes">()();  // which raises if this PyTorch won't do
    return torch::is_ordinary_class(value.type()) ? Kind::torch : Kind::torch_subclass;
  }
  if (is_instance(value, "cupy", "ndarray")) return Kind::cupy;
  if (is_instance(value, "numpy.ma", "MaskedArray")) return Kind::masked_numpy;
  return is_instance(value, "numpy", "ndarray") ? Kind::numpy : Kind::not_an_array;
}

std::vector<ArrayType> known_types;  // guarded by the GIL

[[gnu::noinline]] ArrayType add_type_of(nb::handle value) {
  const Kind kind = classify(value);
  const ArrayType entry{Py_TYPE(value.ptr()), kind,
                        is_torch(kind) ? exchange_api_of(value.type()) : nullptr};
  value.type().inc_ref();
  return known_types.emplace_back(entry);
}

ArrayType type_of(nb::handle value) {
  for (const ArrayType& entry : known_types) {
    if (entry.type == Py_TYPE(value.ptr())) return entry;
  }
  return add_type_of(value);
}

[[noreturn]] void refuse_dtype(nb::handle array, const char* name) {
  core::fail(ROPEKIT_INVALID_TYPE, name, " has the type ", text_of(array.attr("dtype")),
             ", but ropekit takes float32, float16, bfloat16 or float64 data, float8_e4m3fn or "
             "float8_e5m2 caches and results, and int32 or int64 ",
             "indices, in the machine's byte order");
}

int32_t dtype_of(nb::handle array, const char* name) {
  static const nb::handle codes = PyDict_New();
  const nb::object dtype = attribute<"dtype">(array);
  if (const nb::handle code = PyDict_GetItem(codes.ptr(), dtype.ptr())) {
    return nb::cast<int32_t>(code);
  }
  // A type in a foreign byte order prints as ">f4", so it matches no name.
  const std::string spelled = text_of(dtype);
  for (int32_t code = ROPEKIT_FLOAT32; core::element_bytes(code) != 0; ++code) {
    const std::string known = core::dtype_name(code);
    if (spelled != known && spelled != "torch." + known) continue;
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

void set_rank(ropekit_tensor& view, int64_t ndim, const char* name) {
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
  view.dtype = dtype_of(array, name);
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
  view.dtype = dtype_of(array, name);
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

[[noreturn]] void refuse_device(nb::handle array, const char* name) {
  core::fail(ROPEKIT_INVALID_VALUE, name, " must be on the CPU or an NVIDIA GPU, but is on ",
             text_of(array.attr("device")));
}

// It fills the caller's view, since a copy would wait for these narrower stores.
void read_dlpack(nb::handle array, const char* name, const dlpack::ExchangeApi& exchange,
                 ropekit_tensor& view) {
  dlpack::Tensor tensor{};
  if (exchange.borrow(array.ptr(), &tensor) != 0) throw nb::python_error();
  const int32_t dtype = dlpack_dtype_of(tensor);
  if (dtype == ROPEKIT_NO_DTYPE) refuse_dtype(array, name);
  const bool on_cpu = tensor.device_type == dlpack::kCpu || tensor.device_type == dlpack::kCudaHost;
  if (!on_cpu && tensor.device_type != dlpack::kCuda) refuse_device(array, name);
  set_rank(view, tensor.ndim, name);
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.dtype = dtype;
  view.device = on_cpu ? cpu_device : cuda_device(tensor.device_id);
  for (int dim = 0; dim < ROPEKIT_MAX_DIMS; ++dim) {
    view.shape[dim] = dim < tensor.ndim ? tensor.shape[dim] : 0;
    view.strides[dim] = dim < tensor.ndim && tensor.strides != nullptr ? tensor.strides[dim] : 0;
  }
  if (tensor.strides == nullptr) {
    const ropekit_tensor dense = ropekit_dense(view.data, dtype, tensor.ndim, tensor.shape);
    std::ranges::copy(dense.strides, view.strides);
  }
}

// As PyTorch's own export does, for the tensors that its attributes would let pass.
[[noreturn]] void raise_no_memory() {
  PyErr_SetString(PyExc_BufferError, "the tensor has no memory");
  throw nb::python_error();
}

// For a PyTorch without DLPack's exchange API. Its to_dlpack is slower than this, and lacks FP8.
Tensor attribute_view(nb::handle array, const char* name) {
  Tensor view;
  view.dtype = dtype_of(array, name);
  if (attribute<"is_meta">(array).is(Py_True)) raise_no_memory();
  view.data = PyLong_AsVoidPtr(call_method<"data_ptr">(array).ptr());
  if (attribute<"is_cpu">(array).is(Py_False)) {
    // AMD's GPUs count as CUDA in PyTorch.
    if (attribute<"is_cuda">(array).is(Py_False) || !imported<"torch.version", "hip">().is_none()) {
      refuse_device(array, name);
    }
    view.device = cuda_device(nb::cast<int32_t>(call_method<"get_device">(array)));
  }
  const auto shape = nb::borrow<nb::tuple>(attribute<"shape">(array));
  const auto strides = nb::borrow<nb::tuple>(call_method<"stride">(array));
  set_rank(view, static_cast<int64_t>(shape.size()), name);
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (!nb::try_cast(shape[dim], view.shape[dim], false) ||
        !nb::try_cast(strides[dim], view.strides[dim], false)) {
      raise_no_memory();  // its sizes are symbolic
    }
  }
  return view;
}

}  // namespace

Kind kind_of(nb::handle value) {
  const PyTypeObject* type = Py_TYPE(value.ptr());
  const bool is_scalar = value.is_none() || type == &PyLong_Type || type == &PyBool_Type ||
                         type == &PyUnicode_Type || type == &PyFloat_Type;
  return is_scalar ? Kind::not_an_array : type_of(value).kind;
}

Tensor unchecked_view_of(nb::handle array, const char* name, Use use) {
  if (array.is_none()) return {};
  const ArrayType type = type_of(array);
  if (is_torch(type.kind)) {
    Tensor view;
    if (!try_view(array, name, view)) torch::refuse_without_memory(array, name);
    return view;
  }
  if (type.kind == Kind::cupy) return cupy_view(array, name);
  core::require_type(type.kind != Kind::masked_numpy, name,
                     " is a masked array, whose mask would be lost; pass its filled() values");
  core::require_type(type.kind == Kind::numpy, name,
                     " must be a NumPy, PyTorch or CuPy array, but got ", type.type->tp_name);
  return numpy_view(array, name, use);
}

Tensor view_of(nb::handle array, const char* name, Use use) {
  const Tensor view = unchecked_view_of(array, name, use);
  if (is_torch(kind_of(array))) torch::require_value_in_memory(array, view, name);
  return view;
}

// PyTorch's own test for a storage costs more than the view does.
bool try_view(nb::handle tensor, const char* name, ropekit_tensor& view) {
  const dlpack::ExchangeApi* exchange = type_of(tensor).exchange;
  try {
    if (exchange != nullptr) {
      read_dlpack(tensor, name, *exchange, view);
    } else {
      view = attribute_view(tensor, name);
    }
    return true;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
}

nb::object empty_like(nb::handle array, const Tensor& view, const char* name) {
  if (kind_of(array) == Kind::torch) {
    if (nb::object result = torch::quick_empty_like(view)) return result;
  }
  return imported<"ropekit._arrays", "empty_like">()(array, name);
}

nb::object empty_floats(nb::handle beside, Device device, int64_t count) {
  if (kind_of(beside) == Kind::torch) {
    const Tensor view(nullptr, DType::float32, {count}, device);
    if (nb::object result = torch::quick_empty_like(view)) return result;
  }
  return imported<"ropekit._arrays", "empty_beside">()(beside, "q", nb::make_tuple(count),
                                                       "float32");
}

void mark_written(std::span<const nb::handle> arrays) {
  const auto is_tensor = [](nb::handle array) { return is_torch(kind_of(array)); };
  const auto count = std::count_if(arrays.begin(), arrays.end(), is_tensor);
  if (count == 0) return;
  const nb::object tensors = checked(PyTuple_New(count));
  Py_ssize_t next = 0;
  for (const nb::handle array : arrays) {
    if (is_tensor(array)) PyTuple_SET_ITEM(tensors.ptr(), next++, array.inc_ref().ptr());
  }
  torch::increment_versions(tensors);
}

Stream stream_of(nb::handle array, Device device) {
  if (device.type == ROPEKIT_CPU) return {};
  const ArrayType type = type_of(array);
  if (type.exchange != nullptr) {
    void* stream = nullptr;
    if (type.exchange->current_stream(dlpack::kCuda, device.index, &stream) != 0) {
      throw nb::python_error();
    }
    return {device, stream};
  }
  const nb::object address =
      is_torch(type.kind)
          ? attribute<"cuda_stream">(imported<"torch.cuda", "current_stream">()(device.index))
          : attribute<"ptr">(imported<"cupy.cuda", "get_current_stream">()(device.index));
  return {device, PyLong_AsVoidPtr(address.ptr())};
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
