// C++ spellings of the C ABI's tensor view, data types and devices.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "ropekit/ropekit.h"

namespace ropekit {

enum class DType : int32_t {
  float32 = ROPEKIT_FLOAT32,
  float16 = ROPEKIT_FLOAT16,
  bfloat16 = ROPEKIT_BFLOAT16,
  float64 = ROPEKIT_FLOAT64,
  int16 = ROPEKIT_INT16,
  int32 = ROPEKIT_INT32,
  int64 = ROPEKIT_INT64,
  float8_e4m3 = ROPEKIT_FLOAT8_E4M3,
  float8_e5m2 = ROPEKIT_FLOAT8_E5M2,
  complex32 = ROPEKIT_COMPLEX32,
  complex64 = ROPEKIT_COMPLEX64,
};

using Device = ropekit_device;
inline constexpr Device cpu_device{ROPEKIT_CPU, 0};
constexpr Device cuda_device(int32_t index = 0) { return {ROPEKIT_CUDA, index}; }

// Where a call runs. Interfaces that take raw pointers learn their device from it.
struct Stream {
  Device device = cpu_device;
  void* handle = nullptr;  // a cudaStream_t
};

// A view of the caller's memory. A default-constructed one stands for "not given". Sizes that don't
// fit a view leave one that every call refuses, so that constructing never throws.
struct Tensor : ropekit_tensor {
  using Sizes = std::initializer_list<int64_t>;

  Tensor() : ropekit_tensor{} {}
  Tensor(const ropekit_tensor& view) : ropekit_tensor(view) {}

  // Row-major.
  Tensor(const void* memory, DType type, Sizes sizes, Device where = cpu_device)
      : Tensor(dense(memory, type, sizes, where)) {}
  Tensor(const void* memory, DType type, const std::vector<int64_t>& sizes,
         Device where = cpu_device)
      : Tensor(dense(memory, type, sizes, where)) {}

  // A factory, because {a, b} as a fourth constructor argument could be strides or a Device.
  static Tensor strided(const void* memory, DType type, Sizes sizes, Sizes element_strides,
                        Device where = cpu_device) {
    return with_strides(dense(memory, type, sizes, where), element_strides);
  }
  static Tensor strided(const void* memory, DType type, const std::vector<int64_t>& sizes,
                        const std::vector<int64_t>& element_strides, Device where = cpu_device) {
    return with_strides(dense(memory, type, sizes, where), element_strides);
  }

 private:
  template <class List>
  static ropekit_tensor dense(const void* memory, DType type, const List& sizes, Device where) {
    ropekit_tensor view = ropekit_dense(memory, static_cast<int32_t>(type),
                                        static_cast<int32_t>(sizes.size()), std::data(sizes));
    view.device = where;
    return view;
  }

  template <class List>
  static ropekit_tensor with_strides(ropekit_tensor view, const List& steps) {
    if (steps.size() != static_cast<size_t>(view.ndim) || steps.size() > ROPEKIT_MAX_DIMS) {
      view.ndim = -1;
    }
    for (int32_t dim = 0; dim < view.ndim; ++dim) view.strides[dim] = std::data(steps)[dim];
    return view;
  }
};

}  // namespace ropekit
