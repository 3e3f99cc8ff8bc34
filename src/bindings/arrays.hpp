// Views of NumPy, PyTorch and CuPy arrays. Nothing is copied, and neither framework is linked.
#pragma once

#include <nanobind/nanobind.h>

#include "ropekit/tensor.hpp"

namespace ropekit::python {

enum class Use { read, write };

// The view is valid while the array lives. None gives the view that means "not given".
Tensor view_of(nanobind::handle array, const char* name, Use use = Use::read);

// Where a call on `array` runs: its framework's current stream on `device`. This also gives the one
// warning about a fault that an earlier call left on that device.
Stream stream_of(nanobind::handle array, Device device);

// Tells arrays and lists from numbers, NumPy's scalars included.
bool has_length(nanobind::handle value);

// Refuses bool and float, which Python would quietly take for an int.
int64_t integer_of(nanobind::handle value, const char* name);
double real_of(nanobind::handle value, const char* name);

}  // namespace ropekit::python
