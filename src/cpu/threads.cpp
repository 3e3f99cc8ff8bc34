#include "cpu/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "core/error.hpp"

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace ropekit::cpu {
namespace {

// Waking a thread costs about as much as rotating this many bytes.
constexpr double kLeastBytesPerTask = 96 * 1024;

std::atomic<int> chosen_count = 0;

// OpenMP's threads do not survive a fork, and the child would wait for them for ever.
std::atomic<bool> forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Split {
  int64_t count;
  int64_t tasks;
  RangeTask task;
  const void* work;

  void run(int64_t index) const {
    const auto begin = [&](int64_t i) { return count / tasks * i + std::min(i, count % tasks); };
    task(work, begin(index), begin(index + 1));
  }
};

}  // namespace

int thread_count() {
#if defined(_OPENMP)
  if (!forked) return chosen_count > 0 ? chosen_count.load() : omp_get_max_threads();
#endif
  return 1;
}

void set_thread_count(int count) {
  core::require(count >= 0 && count <= kMaxTasks, "the thread count must lie in [0, ", kMaxTasks,
                "], but got ", count);
  chosen_count = count;
}

void run_ranges(const ropekit_parallel_for& pool, int64_t count, double bytes, RangeTask task,
                const void* work) {
  const auto worthwhile =
      static_cast<int64_t>(std::min<double>(bytes / kLeastBytesPerTask, kMaxTasks));
  Split split{count, std::min(count, worthwhile), task, work};
  if (split.tasks > 1 && pool.run != nullptr) {
    const auto run_one = [](void* whole, int64_t index) { static_cast<Split*>(whole)->run(index); };
    pool.run(pool.pool, split.tasks, run_one, &split);
    return;
  }
  const int threads = split.tasks > 1 ? thread_count() : 1;
  if (threads == 1) return task(work, 0, count);

  // The team keeps its size even for few tasks, since resizing it restarts threads.
  split.tasks = std::min<int64_t>(split.tasks, threads);
#if defined(_OPENMP)
#pragma omp parallel for num_threads(threads) schedule(static, 1)
#endif
  for (int64_t index = 0; index < split.tasks; ++index) split.run(index);
}

}  // namespace ropekit::cpu
