// Private: what the vendor adapters share. They check only what the engine can't see, which is the
// vendors' own shapes and flags, and they reshape views. They touch no data.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>

#include "ropekit/compat/abi.h"
#include "ropekit/error.hpp"
#include "ropekit/tensor.hpp"

namespace ropekit::compat::detail {

// An Error that Ascend's statuses tell apart from the rest.
struct NullPointer : Error {
  explicit NullPointer(const char* name)
      : Error(ROPEKIT_INVALID_VALUE, std::string(name) + " must not be null") {}
};

struct ShapeOf {
  const ropekit_tensor& tensor;

  friend std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
    out << '[';
    for (int dim = 0; dim < std::min(shape.tensor.ndim, ROPEKIT_MAX_DIMS); ++dim) {
      out << (dim > 0 ? ", " : "") << shape.tensor.shape[dim];
    }
    return out << ']';
  }
};

template <ropekit_status status = ROPEKIT_INVALID_VALUE, class... Parts>
void require(bool holds, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

inline bool is_given(const Tensor& tensor) { return tensor.dtype != ROPEKIT_NO_DTYPE; }

// The engine gives a meaning to many absent tensors. To a vendor's interface they are null
// pointers.
inline const Tensor& present(const Tensor& tensor, const char* name) {
  const int64_t* end = tensor.shape + std::clamp(tensor.ndim, 0, ROPEKIT_MAX_DIMS);
  const bool is_empty = std::find(tensor.shape, end, 0) != end;
  if (!is_given(tensor) || (tensor.data == nullptr && !is_empty)) throw NullPointer(name);
  return tensor;
}

inline constexpr int64_t kAny = -1;

inline bool has_shape(const Tensor& tensor, Tensor::Sizes pattern) {
  return tensor.ndim == static_cast<int32_t>(pattern.size()) &&
         std::equal(pattern.begin(), pattern.end(), tensor.shape,
                    [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; });
}

inline const Tensor& shaped(const Tensor& tensor, const char* name, Tensor::Sizes pattern,
                            const char* rule) {
  require(has_shape(present(tensor, name), pattern), name, " must be ", rule, ", but has shape ",
          ShapeOf{tensor});
  return tensor;
}

// The listed dimensions, in that order. The others must have size 1.
inline Tensor keep_dims(const Tensor& tensor, std::initializer_list<int> dims) {
  Tensor view = tensor;
  view.ndim = 0;
  for (const int dim : dims) {
    view.shape[view.ndim] = tensor.shape[dim];
    view.strides[view.ndim++] = tensor.strides[dim];
  }
  return view;
}

struct NamedSize {
  const char* name;
  int64_t value;
};

inline void require_not_negative(std::initializer_list<NamedSize> sizes) {
  for (const auto& [name, value] : sizes) {
    require(value >= 0, name, " must not be negative, but got ", value);
  }
}

inline int64_t product(int64_t a, int64_t b, const char* name) {
  int64_t result = 0;
  require(!__builtin_mul_overflow(a, b, &result), name, " must fit 64 bits, but is ", a, " * ", b);
  return result;
}

// Cambricon and Ascend take their data in one of three types, and their tables in the same.
inline void require_one_type(const Tensor& data, const Tensor& other, const char* name) {
  require<ROPEKIT_INVALID_TYPE>(data.dtype == ROPEKIT_FLOAT32 || data.dtype == ROPEKIT_FLOAT16 ||
                                    data.dtype == ROPEKIT_BFLOAT16,
                                "the data must be float32, float16 or bfloat16, but is ",
                                ropekit_detail_dtype_name(data.dtype));
  require<ROPEKIT_INVALID_TYPE>(other.dtype == data.dtype, name, " must have the data's type, ",
                                ropekit_detail_dtype_name(data.dtype), ", but is ",
                                ropekit_detail_dtype_name(other.dtype));
}

// One call to the engine.
struct Problem {
  ropekit_tables tables{};
  ropekit_call call{};

  explicit Problem(ropekit_layout layout, bool interleaved) {
    tables.struct_size = sizeof tables;
    tables.window.pairing = interleaved ? ROPEKIT_INTERLEAVED : ROPEKIT_HALF;
    call.struct_size = sizeof call;
    call.layout = layout;
  }

  void validate() const {
    ropekit_call checked = call;
    checked.flags |= ROPEKIT_VALIDATE_ONLY;
    ropekit::detail::throw_if_failed(ropekit_apply(&tables, &checked));
  }

  // Stream{} stands for the default stream of whichever device holds the tensors.
  void run(Stream stream) {
    ropekit::detail::throw_if_failed(ropekit_detail_check_stream(stream.device, call.q.device));
    call.stream = stream.handle;
    ropekit::detail::throw_if_failed(ropekit_apply(&tables, &call));
  }
};

}  // namespace ropekit::compat::detail
