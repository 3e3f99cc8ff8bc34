// The extension's functions that run the engine.
#pragma once

#include <nanobind/nanobind.h>

#include "bindings/checked_views.hpp"
#include "bindings/record.hpp"

namespace ropekit::python {

// Runs a call on its arrays' memory, and returns the pair of results.
nanobind::object rotate(const Record& call_record, const CheckedViews& views);

void bind_calls(nanobind::module_& module);

}  // namespace ropekit::python
