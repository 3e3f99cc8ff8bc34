#include "engine/backends.hpp"

#include "api/boundary.hpp"
#include "core/validate.hpp"
#include "cuda/backend.hpp"
#include "cuda/schedule.hpp"
#include "engine/host_runner.hpp"
#include "engine/running.hpp"
#include "support/gpu.hpp"

namespace ropekit::test {
namespace {

void run_backwards(void* /*pool*/, int64_t count, void (*task)(void*, int64_t), void* work) {
  while (count > 0) task(work, --count);
}

// Every call fills such a GPU, however small it is.
constexpr gpu::DeviceTraits kTinyGpu{.multiprocessors = 0};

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

  Outcome run(Arguments arguments, Memory& memory, uint64_t seed) override {
    arguments.bind(memory.at(0), nullptr);
    HostQueue queue({.multiprocessors = std::array{kTinyGpu.multiprocessors,
                                                   kTinyGpu.multiprocessors, 3, 132}[seed / 4 % 4],
                     .threads_reversed = seed % 2 == 0,
                     .blocks_reversed = seed / 2 % 2 == 0});
    const Fence fence(memory);
    const ropekit_status status = api::guarded([&] { launch(arguments, queue); });
    if (status != ROPEKIT_OK || queue.faults()->ready == 0) return outcome_of(status);
    return outcome_of(api::guarded([&] { core::raise(queue.faults()->fault); }), true);
  }

 private:
  void launch(const Arguments& arguments, HostQueue& queue) {
    const core::AngleSource source = source_of(arguments);
    core::Job job;
    const char* family = nullptr;
    if (arguments.entry == Entry::tables) {
      const core::TableOutput output = core::validate_table_output(
          source, arguments.call.positions, arguments.cos_out, arguments.sin_out, job);
      gpu::schedule_tables(job, output, queue);
    } else if (arguments.entry == Entry::norm_backward) {
      const core::NormBackward backward =
          core::validate_norm_backward(source, arguments.call, arguments.gradients, job);
      family = gpu::schedule_norm_backward(job, backward, queue);
    } else if (arguments.entry == Entry::shift) {
      core::validate_shift(source, arguments.shift, job);
      std::vector<uint64_t> own(core::SlotSet::words_for(job.problem.tokens.count));
      void* given = arguments.shift.workspace;
      if (gpu::has_work(job.problem))
        family = gpu::schedule_shift(job, given != nullptr ? given : own.data(), queue);
    } else {
      core::validate_rotation(source, arguments.call, job);
      family = gpu::schedule_rotation(job, queue.traits(), queue);
    }
    if (counts_ == nullptr || family == nullptr) return;
    ++(*counts_)[family];
    for (const auto& [feature, name] : {std::pair{core::kSegments, " with segments"},
                                        {core::kRowSums, " with row sums"},
                                        {core::kMultiPassNorm, " with steps"},
                                        {core::kUnsharedRotations, " with own rotations"}}) {
      if ((queue.planned_features() & feature) != 0) ++(*counts_)[std::string(family) + name];
    }
  }

  PlanCounts* counts_;
};

#if ROPEKIT_HAS_CUDA
class Gpu : public Backend {
 public:
  [[nodiscard]] ropekit_device device() const override { return cuda_device(); }

  Outcome run(Arguments arguments, Memory& memory, uint64_t seed) override {
    const auto bytes = static_cast<size_t>(memory.size());
    if (bytes > capacity_) buffer_ = gpu_memory(capacity_ = 2 * bytes);
    arguments.bind(buffer_.get(), stream_.get());
    copy_bytes(buffer_.get(), memory.at(0), bytes, stream_);
    const auto as_a_large_call = [&] {
      core::Job job;
      core::validate_rotation(source_of(arguments), arguments.call, job);
      gpu::rotate(job, &kTinyGpu);
    };
    const bool is_planned_as_large = seed % 2 == 1 && arguments.entry == Entry::rotate;
    const Outcome on_the_host =
        outcome_of(is_planned_as_large ? api::guarded(as_a_large_call) : arguments.invoke());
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
