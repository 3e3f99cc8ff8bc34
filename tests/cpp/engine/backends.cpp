#include "engine/backends.hpp"

#include "api/boundary.hpp"
#include "core/describe.hpp"
#include "engine/host_runner.hpp"
#include "frequencies/rope.hpp"
#include "support/gpu.hpp"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#endif

namespace ropekit::test {
namespace {

Outcome outcome_of(ropekit_status status, bool recorded = false) {
  return status == ROPEKIT_OK ? Outcome{} : Outcome{status, ropekit_last_error(), recorded};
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

void run_backwards(void* /*pool*/, int64_t count, void (*task)(void*, int64_t), void* work) {
  while (count > 0) task(work, --count);
}

class Cpu : public Backend {
 public:
  [[nodiscard]] ropekit_device device() const override { return cpu_device; }

  Outcome run(Arguments arguments, Memory& memory, uint64_t seed) override {
    arguments.bind(memory.at(0), nullptr);
    if (seed % 2 == 0) arguments.call.parallel_for = arguments.shift.parallel_for = {run_backwards};
    const Fence fence(memory);
    return outcome_of(arguments.invoke());
  }
};

class HostRunner : public Backend {
 public:
  explicit HostRunner(PlanCounts* counts) : counts_(counts) {}
  [[nodiscard]] ropekit_device device() const override { return cuda_device(); }

  // A GPU with one multiprocessor takes even a small case for a large call.
  Outcome run(Arguments arguments, Memory& memory, uint64_t seed) override {
    arguments.bind(memory.at(0), nullptr);
    HostQueue queue({.multiprocessors = std::array{1, 1, 3, 132}[seed / 4 % 4],
                     .threads_reversed = seed % 2 == 0,
                     .blocks_reversed = seed / 2 % 2 == 0});
    const Fence fence(memory);
    const ropekit_status status = api::guarded([&] { launch(arguments, queue); });
    if (status != ROPEKIT_OK || queue.faults()->ready == 0) return outcome_of(status);
    return outcome_of(api::guarded([&] { core::raise(queue.faults()->fault); }), true);
  }

 private:
  void launch(const Arguments& arguments, HostQueue& queue) {
    const ropekit_rope* rope = arguments.rope.get();
    const core::Angles angles =
        rope != nullptr ? core::Angles{nullptr, &rope->geometry, &rope->short_context,
                                       rope->max_length_for_call(arguments.call.seq_len)}
                        : core::Angles{&arguments.tables};
    core::Job job;
    if (arguments.entry == Entry::tables) {
      const core::TableOutput output = core::describe_table_output(
          angles, arguments.call.positions, arguments.cos_out, arguments.sin_out, job);
      return queue.write_tables(job, output);
    }
    if (arguments.entry == Entry::norm_backward) {
      const core::NormBackward backward =
          core::describe_norm_backward(angles, arguments.call, arguments.gradients, job);
      if (counts(job)) {
        count("backward", job, cuda::plan_norm_backward(job, backward, queue.traits()));
      }
      return queue.norm_backward(job, backward);
    }
    arguments.entry == Entry::shift ? core::describe_shift(angles, arguments.shift, job)
                                    : core::describe_rotation(angles, arguments.call, job);
    std::vector<uint64_t> own_workspace(core::SlotSet::words_for(job.problem.tokens.count));
    if (arguments.entry == Entry::shift && cuda::has_data(job.problem)) {
      void* given = arguments.shift.workspace;
      queue.find_distinct_slots(job, given != nullptr ? given : own_workspace.data());
    }
    const bool fused = job.problem.fused;
    const std::string family = fused ? "fused" : "plain";
    if (counts(job) && cuda::plan_decode(job, queue.traits())) {
      const bool table_free = job.problem.source == core::Source::frequencies;
      ++(*counts_)[family + (table_free ? ", decode without a table" : ", decode with a table")];
    } else if (counts(job)) {
      count(family, job, cuda::plan_rotation(job, queue.traits()));
    }
    fused ? queue.rotate_fused(job) : queue.rotate_plain(job);
  }

  [[nodiscard]] bool counts(const core::Job& job) const {
    return counts_ != nullptr && cuda::has_data(job.problem);
  }

  void count(const std::string& family, const core::Job& job, const cuda::Plan& plan) {
    const int64_t bytes = plan.width * bytes_of(job.problem.dtype);
    PlanCounts& counts = *counts_;
    ++counts[family + (plan.width == 1 ? ", elements" : ", " + std::to_string(bytes) + " bytes")];
    if (plan.tiling.unit_steps > 1) ++counts[family + ", steps along a head"];
    if (plan.tiling.row_steps > 1) ++counts[family + ", steps across heads"];
    if (plan.tiling.heads_per_thread > 1) ++counts[family + ", several heads per thread"];
  }

  PlanCounts* counts_;
};

#if ROPEKIT_HAS_CUDA
class Gpu : public Backend {
 public:
  [[nodiscard]] ropekit_device device() const override { return cuda_device(); }

  Outcome run(Arguments arguments, Memory& memory, uint64_t /*seed*/) override {
    const auto bytes = static_cast<size_t>(memory.size());
    if (bytes > capacity_) buffer_ = gpu_memory(capacity_ = 2 * bytes);
    arguments.bind(buffer_.get(), stream_.get());
    copy_bytes(buffer_.get(), memory.at(0), bytes, stream_);
    const Outcome on_the_host = outcome_of(arguments.invoke());
    copy_bytes(memory.at(0), buffer_.get(), bytes, stream_);
    return on_the_host.status != ROPEKIT_OK ? on_the_host : outcome_of(ropekit_check(0), true);
  }

 private:
  GpuStream stream_ = gpu_stream();
  GpuMemory buffer_{nullptr, cudaFree};
  size_t capacity_ = 0;
};
#endif

}  // namespace

std::unique_ptr<Backend> cpu_backend() { return std::make_unique<Cpu>(); }

std::unique_ptr<Backend> host_runner_backend(PlanCounts* counts) {
  return std::make_unique<HostRunner>(counts);
}

std::unique_ptr<Backend> gpu_backend() {
#if ROPEKIT_HAS_CUDA
  if (has_gpu()) return std::make_unique<Gpu>();
#endif
  return nullptr;
}

}  // namespace ropekit::test
