#include "core/fault.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <iomanip>

#include "core/error.hpp"

namespace ropekit::core {

Error error_for(const Fault& fault) {
  switch (fault.kind) {
    case Fault::Kind::position:
      return error(ROPEKIT_OUT_OF_RANGE, "positions, offsets included, must lie in the table's ",
                   fault.limit, " rows, but got position ", fault.value, " (token ", fault.where,
                   ")");
    case Fault::Kind::infinite_position:
      return error(ROPEKIT_OUT_OF_RANGE, "positions must be finite, but got ",
                   std::bit_cast<double>(fault.value), " (token ", fault.where, ")");
    case Fault::Kind::short_seq_len:
      return error(ROPEKIT_INVALID_VALUE, "seq_len must be the whole sequence's length, but it ",
                   "chooses the frequencies for at most ", fault.limit, " tokens, and token ",
                   fault.where, " has position ", std::setprecision(17),
                   std::bit_cast<double>(fault.value));
    case Fault::Kind::two_deltas:
      return error(ROPEKIT_INVALID_VALUE,
                   "a slot that is named twice must have one delta, but slot ", fault.value,
                   " has different ones (entries ", std::min(fault.where, fault.limit), " and ",
                   std::max(fault.where, fault.limit), ")");
    case Fault::Kind::slot:
      return error(ROPEKIT_OUT_OF_RANGE, "slots must lie in the cache's ", fault.limit,
                   " rows, but got slot ", fault.value, " (token ", fault.where, ")");
    case Fault::Kind::boundary:
      return error(
          ROPEKIT_INVALID_VALUE,
          "cu_seqlens must start at 0, never decrease and end at or before the token count ",
          fault.limit, ", but cu_seqlens[", fault.where, "] is ", fault.value);
    case Fault::Kind::scale: {
      constexpr std::array kNames{"q's out_scale", "", "k's out_scale", "k_scale", "", "v_scale"};
      return error(ROPEKIT_INVALID_VALUE, kNames.at(fault.limit),
                   " must be finite and not zero in float32, but got ",
                   std::bit_cast<double>(fault.value), " (head ", fault.where, ")");
    }
    case Fault::Kind::none: break;
  }
  return error(ROPEKIT_INTERNAL_ERROR, "a fault of no kind was raised");
}

}  // namespace ropekit::core
