#include "engine/host_runner.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace ropekit::test {
namespace {

// A NaN in every floating-point type, -1 as an index, and no valid bool.
constexpr std::byte kPoison{0xff};

uint64_t volume(gpu::Dim3 size) { return uint64_t{size.x} * size.y * size.z; }

uint64_t in_order(uint64_t number, uint64_t count, bool reversed) {
  return reversed ? count - 1 - number : number;
}

gpu::Dim3 nth(uint64_t number, gpu::Dim3 size) {
  return {static_cast<uint32_t>(number % size.x), static_cast<uint32_t>(number / size.x % size.y),
          static_cast<uint32_t>(number / size.x / size.y)};
}

void demand(bool holds, const char* rule, const gpu::LaunchShape& shape) {
  if (holds) return;
  const auto text = [](gpu::Dim3 size) {
    return std::to_string(size.x) + " x " + std::to_string(size.y) + " x " + std::to_string(size.z);
  };
  throw std::logic_error(std::string(rule) + ": grid " + text(shape.grid) + ", block " +
                         text(shape.block) + ", shared " + std::to_string(shape.shared_bytes));
}

}  // namespace

void HostQueue::run_grid(const Program& program, const gpu::LaunchShape& shape) const {
  const auto& [grid, block, shared_bytes] = shape;
  demand(volume(grid) > 0 && volume(block) > 0, "a launch must not be empty", shape);
  demand(grid.x < 1U << 31 && grid.y <= 65535 && grid.z <= 65535, "the grid is too large", shape);
  demand(volume(block) <= 1024 && block.z <= 64, "the block is too large", shape);
  demand(volume(block) <= program.max_threads, "the block exceeds its launch bounds", shape);
  demand(shared_bytes <= 48 * 1024, "the block has too much shared memory", shape);

  bool waited = false;
  for (uint64_t number = 0; number < volume(grid); ++number) {
    waited |= run_block(program, shape,
                        nth(in_order(number, volume(grid), settings_.blocks_reversed), grid));
  }
  // Otherwise the next kernel, which waits only for this one, could overtake the one before.
  demand(waited, "some block must wait for earlier kernels", shape);
}

bool HostQueue::run_block(const Program& program, const gpu::LaunchShape& shape,
                          gpu::Dim3 index) const {
  const uint64_t threads = volume(shape.block);
  std::vector<std::byte> shared(shape.shared_bytes, kPoison);
  std::vector<std::byte> states(threads * program.state_bytes, kPoison);
  bool waited = false;
  int barriers = 0;
  // Returns whether the warp may go on without the others.
  const auto run_warp = [&](uint64_t warp, int wanted) {
    bool goes_on = false;
    const uint64_t first = warp * gpu::kWarp;
    const uint64_t lanes = std::min<uint64_t>(threads - first, gpu::kWarp);
    for (uint64_t lane = 0; lane < lanes; ++lane) {
      const uint64_t number = first + in_order(lane, lanes, settings_.threads_reversed);
      Stretch stretch{.context = {nth(number, shape.block), index, shape.block, shape.grid,
                                  reinterpret_cast<char*>(shared.data())},
                      .state = &states[number * program.state_bytes],
                      .wanted = wanted};
      program.run(program.call, stretch);
      barriers = stretch.barriers;
      goes_on = stretch.ends_within_warp;
      waited |= stretch.waited;
      demand(wanted > 0 || !stretch.ran_a_body || stretch.waited,
             "every thread must wait for earlier kernels before its first barrier", shape);
    }
    return goes_on;
  };

  // Each warp runs all the way to the block's next barrier before another one starts.
  const uint64_t warps = core::ceil_div<uint64_t>(threads, gpu::kWarp);
  for (int start = 0, end = 0; start <= barriers; start = end + 1) {
    for (uint64_t warp = 0; warp < warps; ++warp) {
      end = start;
      while (run_warp(in_order(warp, warps, settings_.threads_reversed), end)) ++end;
    }
  }
  return waited;
}

}  // namespace ropekit::test
