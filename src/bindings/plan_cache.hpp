// Remembers how a patched model's steps were planned, since every layer asks the same questions.
#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace ropekit::python {

// Keeps a Python function's results by its arguments, of which a tensor counts by its metadata. A
// str is a refusal, and is not kept: its cause may pass, or be an argument too large to keep alive.
class PlanCache {
 public:
  explicit PlanCache(nanobind::object function) : function_(std::move(function)) {}

  nanobind::object get(std::span<PyObject* const> arguments);

 private:
  struct Entry {
    nanobind::object plan;
    std::vector<nanobind::object> held;  // so that no other object can come to have their addresses
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Entries = std::unordered_map<std::string, Entry, Hash, std::equal_to<>>;
  static constexpr size_t kMaxEntries = 4096;

  nanobind::object function_;
  Entries entries_;  // guarded by the GIL
};

void bind_plan_cache(nanobind::module_& module);

}  // namespace ropekit::python
