// How the library refuses a call. The C API turns this exception into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "ropekit/ropekit.h"

namespace ropekit::core {

class Refusal : public std::runtime_error {
 public:
  Refusal(ropekit_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] ropekit_status status() const { return status_; }

 private:
  ropekit_status status_;
};

// The message is the parts, streamed. It names the argument, the rule and the value received.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ropekit_status status, Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Refusal(status, message.str());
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
