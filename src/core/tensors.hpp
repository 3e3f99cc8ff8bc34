// Checks of a single tensor view, and its description in messages.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "ropekit/ropekit.h"

namespace ropekit::core {

inline bool given(const ropekit_tensor& tensor) { return tensor.dtype != ROPEKIT_NO_DTYPE; }

struct TypeFacts {
  const char* name;
  int64_t bytes;
};

inline TypeFacts facts_of(int32_t dtype) {
  static constexpr std::array<TypeFacts, 12> kFacts{{{"no type", 0},
                                                     {"float32", 4},
                                                     {"float16", 2},
                                                     {"bfloat16", 2},
                                                     {"float64", 8},
                                                     {"int32", 4},
                                                     {"int64", 8},
                                                     {"float8_e4m3fn", 1},
                                                     {"float8_e5m2", 1},
                                                     {"int16", 2},
                                                     {"complex32", 4},
                                                     {"complex64", 8}}};
  return static_cast<uint32_t>(dtype) < kFacts.size() ? kFacts[dtype]
                                                      : TypeFacts{"an unknown type", 0};
}

// 0 for a value that is no dtype.
inline int64_t element_bytes(int32_t dtype) { return facts_of(dtype).bytes; }
inline const char* dtype_name(int32_t dtype) { return facts_of(dtype).name; }

struct TypeSet {
  uint32_t mask;
  const char* names;
};

constexpr uint32_t type_mask(std::initializer_list<int> dtypes) {
  uint32_t mask = 0;
  for (const int dtype : dtypes) mask |= 1U << dtype;
  return mask;
}

inline constexpr TypeSet kDataTypes{
    type_mask({ROPEKIT_FLOAT32, ROPEKIT_FLOAT16, ROPEKIT_BFLOAT16, ROPEKIT_FLOAT64}),
    "float32, float16, bfloat16 or float64"};
inline constexpr TypeSet kIndexTypes{type_mask({ROPEKIT_INT32, ROPEKIT_INT64}), "int32 or int64"};
inline constexpr TypeSet kRopePositionTypes{
    kIndexTypes.mask | type_mask({ROPEKIT_FLOAT32, ROPEKIT_FLOAT64}),
    "int32, int64, float32 or float64"};
inline constexpr TypeSet kStorageTypes{
    kDataTypes.mask | type_mask({ROPEKIT_FLOAT8_E4M3, ROPEKIT_FLOAT8_E5M2}),
    "float32, float16, bfloat16, float64, float8_e4m3fn or float8_e5m2"};

// The bytes [first, last) that hold a tensor's elements.
struct ByteRange {
  uintptr_t first = 0;
  uintptr_t last = 0;

  [[nodiscard]] bool empty() const { return first == last; }
};

// Refuses a view that is missing, malformed, misaligned, of another type or on another device.
ByteRange check_tensor(const ropekit_tensor& tensor, const char* name, const TypeSet& types,
                       ropekit_device device);

bool same_shape(const ropekit_tensor& a, const ropekit_tensor& b);

// Refuses a tensor whose shape or type is not that of `model`.
void require_alike(const ropekit_tensor& tensor, const char* name, const ropekit_tensor& model,
                   const char* model_name);

// A dimension of size 1 is never stepped along, so its stride says nothing.
inline int64_t stride_of(const ropekit_tensor& tensor, int dim) {
  return dim >= 0 && tensor.shape[dim] > 1 ? tensor.strides[dim] : 0;
}

inline int64_t byte_stride_of(const ropekit_tensor& tensor, int dim) {
  return stride_of(tensor, dim) * element_bytes(tensor.dtype);
}

// That of the last dimension. A single channel counts as dense.
inline int64_t channel_stride_of(const ropekit_tensor& tensor) {
  const int last = tensor.ndim - 1;
  return tensor.shape[last] > 1 ? byte_stride_of(tensor, last) : element_bytes(tensor.dtype);
}

// Streams as [2, 3, 4].
struct Sizes {
  const int64_t* values;
  int32_t count;
};
inline Sizes shape_of(const ropekit_tensor& tensor) { return {tensor.shape, tensor.ndim}; }
inline Sizes strides_of(const ropekit_tensor& tensor) { return {tensor.strides, tensor.ndim}; }
std::ostream& operator<<(std::ostream& out, Sizes sizes);

}  // namespace ropekit::core
