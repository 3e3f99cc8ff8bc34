// Runs the CUDA kernels on the host, with their real launch plans. That checks their indexing and
// their barriers, under the host's sanitizers. Only a real GPU checks the rest.
#pragma once

#include <bit>
#include <cstddef>
#include <stdexcept>
#include <type_traits>

#include "cuda/thread_work.hpp"

namespace ropekit::test {

// One thread's view of one stretch of a kernel between two barriers, of its block or of its warp. A
// kernel's control flow depends only on its parameters and its block, so the thread reaches that
// stretch by running the kernel from the top and skipping the bodies of all others. Bodies with no
// barrier between them thus run back to back, before the next thread has started on either.
struct Stretch {
  gpu::ThreadContext context;
  std::byte* state;  // the next thread's follows it
  int wanted;
  int barriers = 0;
  bool ends_within_warp = false;  // at a shuffle, which holds no other warp back
  bool ran_a_body = false;
  bool waited = false;
};

template <class State>
class HostBlock {
 public:
  explicit HostBlock(Stretch& stretch) : stretch_(stretch) {}

  [[nodiscard]] gpu::Dim3 index() const { return stretch_.context.block; }
  [[nodiscard]] gpu::Dim3 size() const { return stretch_.context.block_size; }
  [[nodiscard]] gpu::Dim3 grid_size() const { return stretch_.context.grid_size; }

  template <class Body>
  void each_thread(const Body& body) {
    if (stretch_.barriers != stretch_.wanted) return;
    stretch_.ran_a_body = true;
    body(stretch_.context, *reinterpret_cast<State*>(stretch_.state));
  }
  void sync() const { ++stretch_.barriers; }

  // The first thread of each run of lanes does all of its shuffles.
  template <int kCount, class Select>
  void sum_across_lanes(uint32_t lanes, const Select& select) {
    sync_warp();
    each_thread([&](const gpu::ThreadContext& context, State& own) {
      const gpu::Dim3 size = context.block_size;
      if (lanes > 32 || !std::has_single_bit(lanes) || size.x * size.y % lanes != 0) {
        throw std::logic_error("a shuffle needs a power of two of lanes, within a warp");
      }
      if ((context.thread.y * size.x + context.thread.x) % lanes != 0) return;
      const auto of = [&](uint32_t lane) { return select((&own)[lane]); };
      for (uint32_t distance = 1; distance < lanes; distance *= 2) {
        for (uint32_t lane = 0; lane < lanes; ++lane) {
          if ((lane & distance) != 0) continue;
          for (int i = 0; i < kCount; ++i)
            of(lane + distance)[i] = of(lane)[i] += of(lane + distance)[i];
        }
      }
    });
    sync_warp();
  }

  void wait_for_earlier_kernels() const { stretch_.waited = true; }
  void let_later_kernels_start() const {
    if (!stretch_.waited) throw std::logic_error("a thread must wait before later kernels start");
  }

 private:
  void sync_warp() const { stretch_.ends_within_warp |= stretch_.barriers++ == stretch_.wanted; }

  Stretch& stretch_;
};

// The Queue of cuda/schedule.hpp. It throws std::logic_error where a launch breaks a rule of CUDA.
class HostQueue {
 public:
  struct Settings {
    int multiprocessors = 1;
    bool threads_reversed = false;
    bool blocks_reversed = false;
  };

  explicit HostQueue(const Settings& settings)
      : settings_(settings), traits_{.multiprocessors = settings.multiprocessors} {}

  [[nodiscard]] const gpu::DeviceTraits& traits() const { return traits_; }
  [[nodiscard]] core::Features planned_features() const { return planned_features_; }
  gpu::FaultRecord* faults() { return &faults_; }

  static void fill_bytes(void* data, int value, size_t bytes) { std::memset(data, value, bytes); }

  template <class Kernel>
  void launch(const gpu::LaunchShape& shape, const typename Kernel::Call& call) {
    using State = typename Kernel::State;
    static_assert(sizeof call <= 4096, "CUDA's limit on parameters");
    static_assert(std::is_trivially_copyable_v<State>);
    const auto run = [](const void* erased, Stretch& stretch) {
      HostBlock<State> block(stretch);
      Kernel::run(*static_cast<const typename Kernel::Call*>(erased), block);
    };
    if constexpr (requires { call.tiling; }) planned_features_ = call.problem.features;
    run_grid({run, &call, sizeof(State), Kernel::kMaxThreads}, shape);
  }

 private:
  struct Program {
    void (*run)(const void* call, Stretch& stretch);
    const void* call;
    size_t state_bytes;
    uint32_t max_threads;
  };

  void run_grid(const Program& program, const gpu::LaunchShape& shape) const;
  // Returns whether the block waited for earlier kernels.
  [[nodiscard]] bool run_block(const Program& program, const gpu::LaunchShape& shape,
                               gpu::Dim3 index) const;

  Settings settings_;
  gpu::DeviceTraits traits_;
  gpu::FaultRecord faults_{};
  core::Features planned_features_ = 0;
};

}  // namespace ropekit::test
