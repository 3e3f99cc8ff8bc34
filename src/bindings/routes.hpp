// Decides which route a call takes. python/ropekit/_torch/routes.py describes the routes.
#pragma once

#include <nanobind/nanobind.h>

namespace ropekit::python {

void bind_routes(nanobind::module_& module);

}  // namespace ropekit::python
