// Spreads a large call over OpenMP's threads, or over the caller's pool.
#pragma once

#include <cstdint>

#include "ropekit/ropekit.h"

namespace ropekit::cpu {

inline constexpr int kMaxTasks = 1024;  // and so threads

int thread_count();
void set_thread_count(int count);

using RangeTask = void (*)(const void* work, int64_t begin, int64_t end);
void run_ranges(const ropekit_parallel_for& pool, int64_t count, double bytes, RangeTask task,
                const void* work);

// Calls body(begin, end) on ranges that together make [0, count). `bytes` is the size of all the
// data: a small call stays on the calling thread. The body must not throw.
template <class Body>
void for_ranges(const ropekit_parallel_for& pool, int64_t count, double bytes, const Body& body) {
  const RangeTask task = [](const void* work, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(work))(begin, end);
  };
  run_ranges(pool, count, bytes, task, &body);
}

}  // namespace ropekit::cpu
