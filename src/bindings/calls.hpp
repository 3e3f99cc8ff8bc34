// The extension's functions that run the engine.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

#include "bindings/record.hpp"
#include "ropekit/ropekit.h"

namespace ropekit::python {

// The views that choosing a route has taken and checked, so that no tensor is read twice.
class CheckedViews {
 public:
  CheckedViews() {}  // which leaves the arrays unset, since clearing them would take time

  // Where to put the view of `array`. Past the capacity, it replaces the last one.
  ropekit_tensor& add(nanobind::handle array) {
    count_ = std::min(count_, kCapacity - 1);
    arrays_[count_] = array.ptr();
    return views_[count_++];
  }

  [[nodiscard]] const ropekit_tensor* find(nanobind::handle array) const {
    for (size_t i = 0; i < count_; ++i) {
      if (arrays_[i] == array.ptr()) return &views_[i];
    }
    return nullptr;
  }

 private:
  static constexpr size_t kCapacity = 16;
  size_t count_ = 0;
  PyObject* arrays_[kCapacity];
  ropekit_tensor views_[kCapacity];
};

// Runs a call on its arrays' memory, and returns the pair of results.
nanobind::object rotate(const Record& call_record, const CheckedViews& views);

void bind_calls(nanobind::module_& module);

}  // namespace ropekit::python
