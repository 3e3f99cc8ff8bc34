// Runs the CUDA kernels on the host, with their real launch plans. That checks their indexing and
// their barriers, under the host's sanitizers. Only a real GPU checks the rest.
#pragma once

#include <bit>
#include <cstddef>
#include <stdexcept>
#include <type_traits>

#include "cuda/schedule.hpp"

namespace ropekit::test {

// One thread's view of one stretch of a kernel between two barriers. A kernel's control flow
// depends only on its parameters and its block, so the thread reaches that stretch by running the
// kernel from the top and skipping all other phases. Phases with no barrier between them thus run
// back to back, before the next thread has started on either.
struct Stretch {
  cuda::Where where;
  std::byte* registers;
  int next_along_x;  // 1 or -1: where that thread's registers lie
  int wanted;
  int barriers = 0;
  bool ran_a_phase = false;
  bool waited = false;
};

template <class Registers>
class HostBlock {
 public:
  explicit HostBlock(Stretch& stretch) : stretch_(stretch) {}

  [[nodiscard]] cuda::Dim3 index() const { return stretch_.where.block; }
  [[nodiscard]] cuda::Dim3 size() const { return stretch_.where.block_size; }
  [[nodiscard]] cuda::Dim3 grid_size() const { return stretch_.where.grid_size; }

  template <class Phase>
  void last_phase(const Phase& phase) {
    if (stretch_.barriers != stretch_.wanted) return;
    stretch_.ran_a_phase = true;
    phase(stretch_.where, *reinterpret_cast<Registers*>(stretch_.registers));
  }
  template <class Phase>
  void phase(const Phase& phase) {
    last_phase(phase);
    barrier();
  }
  void barrier() const { ++stretch_.barriers; }

  // The first thread along x does the shuffles of its whole row.
  template <int kCount, class Select>
  void add_along_x(const Select& select) {
    barrier();
    phase([&](const cuda::Where& where, Registers& own) {
      const auto lanes = static_cast<int>(where.block_size.x);
      if (lanes > 32 || !std::has_single_bit(where.block_size.x)) {
        throw std::logic_error("a shuffle needs a power of two of lanes, within a warp");
      }
      if (where.thread.x != 0) return;
      const auto of = [&](int lane) { return select((&own)[lane * stretch_.next_along_x]); };
      for (int distance = 1; distance < lanes; distance *= 2) {
        for (int lane = 0; lane < lanes; ++lane) {
          if ((lane & distance) != 0) continue;
          for (int i = 0; i < kCount; ++i) {
            of(lane + distance)[i] = of(lane)[i] += of(lane + distance)[i];
          }
        }
      }
    });
  }

  void wait_for_earlier_kernels() const { stretch_.waited = true; }
  void let_later_kernels_start() const {
    if (!stretch_.waited) throw std::logic_error("a thread must wait before later kernels start");
  }

 private:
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

  [[nodiscard]] const cuda::DeviceTraits& traits() const { return traits_; }
  cuda::FaultRecord* faults() { return &faults_; }

  static void fill_bytes(void* data, int value, size_t bytes) { std::memset(data, value, bytes); }

  template <class Kernel>
  void launch(const cuda::LaunchShape& shape, const typename Kernel::Parameters& parameters) const {
    using Registers = typename Kernel::Registers;
    static_assert(sizeof parameters <= 4096, "CUDA's limit on parameters");
    static_assert(std::is_trivially_copyable_v<Registers>);
    const auto run = [](const void* erased, Stretch& stretch) {
      HostBlock<Registers> block(stretch);
      Kernel::run(*static_cast<const typename Kernel::Parameters*>(erased), block);
    };
    run_grid({run, &parameters, sizeof(Registers), Kernel::kMostThreads}, shape);
  }

  // Each family of kernels is instantiated in a file of its own.
  void rotate_plain(const core::Job& job);
  void rotate_fused(const core::Job& job);
  void find_distinct_slots(core::Job& job, void* workspace);
  void write_tables(const core::Job& job, const core::TableOutput& output);
  void norm_backward(const core::Job& job, const core::NormBackward& backward);

 private:
  struct Program {
    void (*run)(const void* parameters, Stretch& stretch);
    const void* parameters;
    size_t register_bytes;
    uint32_t most_threads;
  };

  void run_grid(const Program& program, const cuda::LaunchShape& shape) const;
  // Returns whether the block waited for earlier kernels.
  [[nodiscard]] bool run_block(const Program& program, const cuda::LaunchShape& shape,
                               cuda::Dim3 index) const;

  Settings settings_;
  cuda::DeviceTraits traits_;
  cuda::FaultRecord faults_{};
};

}  // namespace ropekit::test
