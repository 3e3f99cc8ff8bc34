// _core.Rope, which wraps ropekit::Rope, and the functions that make one.
#pragma once

#include <nanobind/nanobind.h>

#include "ropekit/rope.hpp"

namespace ropekit::python {

void bind_rope(nanobind::module_& module);

}  // namespace ropekit::python
