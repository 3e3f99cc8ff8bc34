// A bad value in a tensor of indices. The CPU raises it before its first write; a GPU records it.
#pragma once

#include <cstdint>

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
    boundary
  };

  Kind kind = Kind::none;
  int64_t where = 0;  // the token's number in memory order, or the index into cu_seqlens
  int64_t value = 0;
  int64_t limit = 0;
};

Error error_for(const Fault& fault);
[[noreturn]] inline void raise(const Fault& fault) { throw error_for(fault); }

}  // namespace ropekit::core
