#include "engine/host_runner.hpp"

#include <stdexcept>
#include <string>
#include <vector>

namespace ropekit::test {
namespace {

// A NaN in every floating-point type, -1 as an index, and no valid bool.
constexpr std::byte kPoison{0xff};

uint64_t volume(gpu::Dim3 size) { return uint64_t{size.x} * size.y * size.z; }

gpu::Dim3 nth(uint64_t number, gpu::Dim3 size, bool reversed) {
  if (reversed) number = volume(size) - 1 - number;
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
    waited |= run_block(program, shape, nth(number, grid, settings_.blocks_reversed));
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
  for (int wanted = 0, barriers = 0; wanted <= barriers; ++wanted) {
    for (uint64_t number = 0; number < threads; ++number) {
      Stretch stretch{.context = {nth(number, shape.block, settings_.threads_reversed), index,
                                  shape.block, shape.grid, reinterpret_cast<char*>(shared.data())},
                      .states = &states[number * program.state_bytes],
                      .next_lane = settings_.threads_reversed ? -1 : 1,
                      .wanted = wanted};
      program.run(program.call, stretch);
      barriers = stretch.barriers;
      waited |= stretch.waited;
      demand(wanted > 0 || !stretch.ran_a_body || stretch.waited,
             "every thread must wait for earlier kernels before its first barrier", shape);
    }
  }
  return waited;
}

}  // namespace ropekit::test
