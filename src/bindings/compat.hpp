// The vendors' operators, which call the C++ adapters of ropekit/compat.
#pragma once

#include <nanobind/nanobind.h>

namespace ropekit::python {

void bind_compat(nanobind::module_& module);

}  // namespace ropekit::python
