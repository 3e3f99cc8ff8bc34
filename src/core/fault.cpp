#include "core/fault.hpp"

#include <bit>

#include "core/error.hpp"

namespace ropekit::core {

void raise(const Fault& fault, const char* prefix) {
  switch (fault.kind) {
    case Fault::Kind::position:
      fail(ROPEKIT_OUT_OF_RANGE, prefix, "positions, offsets included, must lie in the table's ",
           fault.limit, " rows, but got position ", fault.value, " (token ", fault.where, ")");
    case Fault::Kind::infinite_position:
      fail(ROPEKIT_OUT_OF_RANGE, prefix, "positions must be finite, but got ",
           std::bit_cast<double>(fault.value), " (token ", fault.where, ")");
    case Fault::Kind::slot:
      fail(ROPEKIT_OUT_OF_RANGE, prefix, "slots must lie in the cache's ", fault.limit,
           " rows, but got slot ", fault.value, " (token ", fault.where, ")");
    case Fault::Kind::boundary:
      fail(ROPEKIT_INVALID_VALUE, prefix,
           "cu_seqlens must start at 0, never decrease and end at or before the token count ",
           fault.limit, ", but cu_seqlens[", fault.where, "] is ", fault.value);
    case Fault::Kind::none: break;
  }
  fail(ROPEKIT_INTERNAL_ERROR, "a fault of no kind was raised");
}

}  // namespace ropekit::core
