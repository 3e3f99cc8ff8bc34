// What every function of the C ABI does at the boundary.
#pragma once

#include "core/error.hpp"

namespace ropekit::api {

// Stores the message of the exception being handled, and returns its status.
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

// Refuses a struct_size below ours, or one above ours whose unknown fields are set. Every struct
// still has its first layout; once one grows, its older sizes must be zero-extended here.
void check_struct_size(const void* value, size_t declared, size_t known, const char* name);

template <class Struct>
Struct& tagged(Struct* pointer, const char* name) {
  Struct& value = pointee(pointer, name);
  if (value.struct_size != sizeof value) {
    check_struct_size(pointer, value.struct_size, sizeof value, name);
  }
  return value;
}

}  // namespace ropekit::api
