// The extension's functions that run the engine.
#pragma once

#include <nanobind/nanobind.h>

namespace ropekit::python {

void bind_calls(nanobind::module_& module);

}  // namespace ropekit::python
