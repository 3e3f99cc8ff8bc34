#include "api/boundary.hpp"

#include <algorithm>
#include <cstdio>
#include <new>

namespace ropekit::api {
namespace {

// A fixed buffer, so that reporting a failed allocation needs no allocation.
thread_local char last_message[2048];

}  // namespace

ropekit_status report(ropekit_status status, const char* message) noexcept {
  (void)std::snprintf(last_message, sizeof last_message, "%s", message);
  return status;
}

ropekit_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& refusal) {
    return report(refusal.status(), refusal.what());
  } catch (const std::bad_alloc&) {
    return report(ROPEKIT_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(ROPEKIT_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(ROPEKIT_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

size_t shared_size(const void* value, size_t first, size_t known, const char* name) {
  constexpr size_t kMaxSize = size_t{1} << 14;
  const size_t declared = *static_cast<const size_t*>(value);
  core::require(declared >= first && declared <= kMaxSize && declared % alignof(size_t) == 0, name,
                ".struct_size must be the sizeof the struct, ", known, ", but got ", declared);
  if (declared <= known) return declared;
  const auto* bytes = static_cast<const unsigned char*>(value);
  core::require(std::all_of(bytes + known, bytes + declared, [](auto byte) { return byte == 0; }),
                name,
                " sets fields that ropekit " ROPEKIT_VERSION " does not know: its struct_size is ",
                declared, ", and only ", known, " bytes are understood");
  return known;
}

}  // namespace ropekit::api

const char* ropekit_last_error(void) { return ropekit::api::last_message; }
