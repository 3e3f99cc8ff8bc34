// Views of NumPy, PyTorch and CuPy arrays. Nothing is copied, and neither framework is linked.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

#include "ropekit/tensor.hpp"

namespace ropekit::python {

enum class Kind { not_an_array, numpy, masked_numpy, cupy, torch, torch_subclass };

Kind kind_of(nanobind::handle value);

enum class Use { read, write };

// The view is valid while the array lives. None gives the view that means "not given".
Tensor view_of(nanobind::handle array, const char* name, Use use = Use::read);

// The same, without asking whether a PyTorch tensor's memory holds its value.
Tensor unchecked_view_of(nanobind::handle array, const char* name, Use use);

// The same for a PyTorch tensor, unless it has no storage, as a sparse or a functorch one hasn't.
bool try_view(nanobind::handle tensor, const char* name, ropekit_tensor& view);

// A new array of the same kind, type, device and memory order.
nanobind::object empty_like(nanobind::handle array, const Tensor& view, const char* name);
// A new float32 vector of the same kind as `beside`, which is on `device`.
nanobind::object empty_floats(nanobind::handle beside, Device device, int64_t count);

// Tells autograd about writes that went around PyTorch. Values that are no tensors are skipped. No
// Python code runs here, so Ctrl-C can't come between a write and this.
void mark_written(std::span<const nanobind::handle> arrays);

// Where a call on `array` runs: its framework's current stream on `device`.
Stream stream_of(nanobind::handle array, Device device);

// Tells arrays and lists from numbers, NumPy's scalars included.
bool has_length(nanobind::handle value);

// Refuses bool and float, which Python would quietly take for an int.
int64_t integer_of(nanobind::handle value, const char* name);
double real_of(nanobind::handle value, const char* name);

}  // namespace ropekit::python
