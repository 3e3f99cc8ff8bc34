// The entry of a Python call: it makes the call's record, and sends it along its route.
// python/ropekit/_torch/routes.py describes the routes.
#pragma once

#include <nanobind/nanobind.h>

namespace ropekit::python {

void bind_routes(nanobind::module_& module);

}  // namespace ropekit::python
