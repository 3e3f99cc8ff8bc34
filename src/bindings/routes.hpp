// The entry of a Python call: it makes the call's record, and sends it along its route.
// python/ropekit/_torch/routes.py describes the routes.
#pragma once

#include <nanobind/nanobind.h>

#include "bindings/record.hpp"

namespace ropekit::python {

// Returns the pair of results.
nanobind::object dispatch(const Record& record);

void bind_routes(nanobind::module_& module);

}  // namespace ropekit::python
