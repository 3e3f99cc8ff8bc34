// A bad value in a tensor of indices. The CPU raises it before its first write; a GPU records it.
#pragma once

#include <cstdint>

namespace ropekit::core {

struct Fault {
  enum class Kind : int32_t { none, position, infinite_position, slot, boundary };

  Kind kind = Kind::none;
  int64_t where = 0;  // the token's number in memory order, or the index into cu_seqlens
  int64_t value = 0;
  int64_t limit = 0;
};

[[noreturn]] void raise(const Fault& fault, const char* prefix = "");

}  // namespace ropekit::core
