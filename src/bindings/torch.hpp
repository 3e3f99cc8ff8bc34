// What the extension asks of PyTorch, through Python objects and without linking it. The private
// names among them come from ropekit._torch.internals.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "ropekit/tensor.hpp"

namespace ropekit::python::torch {

// Whether a mode, a tracer, a functorch transform or forward mode has to see every operation.
bool intercepts_calls();

bool is_grad_enabled();
bool requires_grad(nanobind::handle tensor, const ropekit_tensor& view);

// Tensor and Parameter themselves, whose operations no subclass overrides.
bool is_ordinary_class(nanobind::handle type);

// Whether the tensor's memory holds its value. It doesn't for zero tensors, or for lazily
// negated or conjugated views. Raises if the storage was freed.
bool value_is_in_memory(nanobind::handle tensor, const ropekit_tensor& view, const char* name);

// Raises unless a kernel may use `view`, which PyTorch gave for `tensor`.
void require_value_in_memory(nanobind::handle tensor, const Tensor& view, const char* name);

[[noreturn]] void refuse_without_memory(nanobind::handle tensor, const char* name);

// torch.empty_like for a tensor with this view, or null where only that function itself will do.
nanobind::object quick_empty_like(const Tensor& view);

// Tells autograd that each tensor in the tuple was written.
void increment_versions(nanobind::handle tensors);

}  // namespace ropekit::python::torch
