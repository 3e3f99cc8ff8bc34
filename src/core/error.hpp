// How the library refuses a call. The C API turns the exception into a status and a message.
#pragma once

#include <sstream>

#include "ropekit/error.hpp"

namespace ropekit::core {

// The message is the parts, streamed. It names the argument, the rule and the value received.
template <class... Parts>
Error error(ropekit_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return {status, message.str()};
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ropekit_status status, Parts... parts) {
  throw error(status, parts...);
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(ROPEKIT_INVALID_VALUE, parts...);
}

template <class... Parts>
void require_type(bool holds, const Parts&... parts) {
  if (!holds) fail(ROPEKIT_INVALID_TYPE, parts...);
}

}  // namespace ropekit::core
