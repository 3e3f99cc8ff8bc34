// Fast paths for the steps of a patched model (python/ropekit/integrations/_steps.py).
#pragma once

#include <nanobind/nanobind.h>

namespace ropekit::python {

void bind_patch_steps(nanobind::module_& module);

}  // namespace ropekit::python
