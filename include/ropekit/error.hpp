// What the C++ interface throws.
#pragma once

#include <stdexcept>
#include <string>

#include "ropekit/ropekit.h"

namespace ropekit {

class Error : public std::runtime_error {
 public:
  Error(ropekit_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] ropekit_status status() const noexcept { return status_; }

 private:
  ropekit_status status_;
};

namespace detail {

inline void throw_if_failed(ropekit_status status) {
  if (status != ROPEKIT_OK) throw Error(status, ropekit_last_error());
}

}  // namespace detail
}  // namespace ropekit
