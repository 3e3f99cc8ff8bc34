// What every function of the C ABI does at the boundary.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/error.hpp"
#include "ropekit/elementwise/abi.h"

namespace ropekit::api {

// Stores the message for ropekit_last_error, and returns the status.
ropekit_status report(ropekit_status status, const char* message) noexcept;
// The same for the exception being handled.
ropekit_status report_current_exception() noexcept;

template <class Body>
ropekit_status guarded(const Body& body) noexcept {
  try {
    body();
    return ROPEKIT_OK;
  } catch (...) {
    return report_current_exception();
  }
}

template <class T>
T& pointee(T* pointer, const char* name) {
  core::require(pointer != nullptr, name, " must not be null");
  return *pointer;
}

// The size of each struct in the first release that had it. A struct grows only at its end, and
// must end in no padding, so that every size names a set of fields.
template <class Struct>
inline constexpr size_t kFirstSize = 0;

#define ROPEKIT_FIRST_ENDED_WITH(Struct, field) \
  template <>                                   \
  inline constexpr size_t kFirstSize<Struct> = (offsetof(Struct, field) + sizeof(Struct::field))

// NOLINTBEGIN(bugprone-sizeof-expression): some of these fields are pointers
ROPEKIT_FIRST_ENDED_WITH(ropekit_norm, weight_offset);
ROPEKIT_FIRST_ENDED_WITH(ropekit_store, v_scale);
ROPEKIT_FIRST_ENDED_WITH(ropekit_call, parallel_for);
ROPEKIT_FIRST_ENDED_WITH(ropekit_tables, grid_width);
ROPEKIT_FIRST_ENDED_WITH(ropekit_shift, parallel_for);
ROPEKIT_FIRST_ENDED_WITH(ropekit_gradients, workspace_bytes);
ROPEKIT_FIRST_ENDED_WITH(ropekit_projection, v_out);
ROPEKIT_FIRST_ENDED_WITH(ropekit_info, num_threads);
ROPEKIT_FIRST_ENDED_WITH(ropekit_scaling, partial_rotary_factor);
ROPEKIT_FIRST_ENDED_WITH(ropekit_rope_settings, axial_widths_count);
ROPEKIT_FIRST_ENDED_WITH(ropekit_config, overrides);
ROPEKIT_FIRST_ENDED_WITH(ropekit_rope_description, softmax_factor);
ROPEKIT_FIRST_ENDED_WITH(ropekit_detail_graph, launch);
// NOLINTEND(bugprone-sizeof-expression)

// Returns how many bytes both the caller and this release know. Refuses a size below `first`, and a
// later release's struct whose new fields are set.
size_t shared_size(const void* value, size_t first, size_t known, const char* name);

// The caller's struct in this release's layout. Fields that the caller does not know are zero.
template <class Struct>
Struct read_struct(const Struct* pointer, const char* name) {
  static_assert(kFirstSize<Struct> > 0);
  if (pointee(pointer, name).struct_size == sizeof(Struct)) return *pointer;
  Struct value{};
  std::memcpy(&value, pointer, shared_size(pointer, kFirstSize<Struct>, sizeof value, name));
  return value;
}

// Writes the fields that the caller knows, and leaves its struct_size.
template <class Struct>
void write_struct(Struct* pointer, const char* name, Struct value) {
  static_assert(kFirstSize<Struct> > 0);
  value.struct_size = pointee(pointer, name).struct_size;
  std::memcpy(pointer, &value, shared_size(pointer, kFirstSize<Struct>, sizeof value, name));
}

}  // namespace ropekit::api
