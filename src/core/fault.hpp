// A bad value in a tensor of indices or scales. The CPU raises it before its first write; a GPU
// records it.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "ropekit/error.hpp"

namespace ropekit::core {

struct Fault {
  enum class Kind : int32_t {
    none,
    position,
    infinite_position,
    short_seq_len,
    slot,
    two_deltas,
    boundary,
    scale
  };

  Kind kind = Kind::none;
  int64_t where = 0;  // the token's number in memory order, an index into cu_seqlens, or a head
  int64_t value = 0;
  int64_t limit = 0;
};

ROPEKIT_INLINE Fault scale_fault(uint32_t operand, uint32_t output, uint32_t head, double scale) {
  return {Fault::Kind::scale, head, bit_cast<int64_t>(scale), 2 * operand + output};
}

Error error_for(const Fault& fault);
[[noreturn]] inline void raise(const Fault& fault) { throw error_for(fault); }

}  // namespace ropekit::core
