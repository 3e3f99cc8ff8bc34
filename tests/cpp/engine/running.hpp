// What every way of running a Case needs.
#pragma once

#include <cstdlib>

#include "core/validate.hpp"
#include "engine/expectation.hpp"
#include "frequencies/rope.hpp"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#endif

namespace ropekit::test {

inline int64_t setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : fallback;
}

inline Outcome outcome_of(ropekit_status status, bool recorded = false) {
  return status == ROPEKIT_OK ? Outcome{} : Outcome{status, ropekit_last_error(), recorded};
}

inline core::AngleSource source_of(const Arguments& arguments) {
  const ropekit_rope* rope = arguments.rope.get();
  if (rope == nullptr) return {&arguments.tables};
  return {nullptr, &rope->geometry, &rope->short_context,
          rope->max_length_for_call(arguments.call.seq_len)};
}

// While it lives, AddressSanitizer also catches reads of the junk between tensors.
class Fence {
 public:
  explicit Fence(const Memory& memory) : memory_(memory) {
    ASAN_POISON_MEMORY_REGION(memory.at(0), memory.size());
    for (const Memory::Range& range : memory.reserved()) {
      ASAN_UNPOISON_MEMORY_REGION(memory.at(range.first), range.bytes);
    }
  }
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  ~Fence() { ASAN_UNPOISON_MEMORY_REGION(memory_.at(0), memory_.size()); }

 private:
  const Memory& memory_;
};

}  // namespace ropekit::test
