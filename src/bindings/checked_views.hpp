// The views that choosing a route has taken and checked, so that no tensor is read twice.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

#include "bindings/arrays.hpp"

namespace ropekit::python {

// It holds no references, so it serves only while the caller holds the tensors.
class CheckedViews {
 public:
  CheckedViews() {}  // which leaves the arrays unset, since clearing them would take time

  // Where to put the view of `tensor`. Past the capacity, it replaces the last one.
  ropekit_tensor& add(nanobind::handle tensor) {
    count_ = std::min(count_, kCapacity - 1);
    tensors_[count_] = tensor.ptr();
    return views_[count_++];
  }

  [[nodiscard]] const ropekit_tensor* find(nanobind::handle array) const {
    for (size_t i = 0; i < count_; ++i) {
      if (tensors_[i] == array.ptr()) return &views_[i];
    }
    return nullptr;
  }

  // `view_of` for any array.
  [[nodiscard]] Tensor of(nanobind::handle array, const char* name, Use use = Use::read) const {
    const ropekit_tensor* known = find(array);
    return known != nullptr ? Tensor(*known) : view_of(array, name, use);
  }

 private:
  static constexpr size_t kCapacity = 16;
  size_t count_ = 0;
  PyObject* tensors_[kCapacity];
  ropekit_tensor views_[kCapacity];
};

}  // namespace ropekit::python
