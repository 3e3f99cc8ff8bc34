// How a Job is laid over a grid. Planning is arithmetic on sizes, and makes no CUDA call.
//
// A head is cut into units of two packets. The units that turn come first, and then those that
// cover the channels outside the window. A row is a few consecutive heads of one operand.
//
//   threadIdx.x  a unit        blockIdx.z  further units
//   threadIdx.y  a row         blockIdx.y  further rows
//   threadIdx.z  a token       blockIdx.x  further tokens
//
// Where memory holds a token's heads together, its further rows go along blockIdx.x too. Blocks
// that run at the same time then cover one stretch of memory, which is worth 3% of the bandwidth.
//
// The threads that differ only in y turn the same pairs of the same token. They divide the work of
// finding those coefficients, and share them through shared memory.
#pragma once

#include "core/pairs.hpp"
#include "cuda/packet.hpp"

namespace ropekit::cuda {

struct Dim3 {
  uint32_t x = 1;
  uint32_t y = 1;
  uint32_t z = 1;
};

struct LaunchShape {
  Dim3 grid;
  Dim3 block;
  uint32_t shared_bytes = 0;
};

struct DeviceTraits {
  int multiprocessors;
};

// Launch bounds. They fix the registers of a thread, and so the bytes in flight on a
// multiprocessor.
inline constexpr uint32_t kForwardThreads = 288;
inline constexpr uint32_t kForwardBlocks = 3;
inline constexpr uint32_t kBackwardThreads = 320;
inline constexpr uint32_t kBackwardBlocks = 2;
inline constexpr uint32_t kWarp = 32;

// Narrow packets need more heads to keep as many bytes in flight.
constexpr int heads_per_thread(size_t packet_bytes) { return packet_bytes >= 16 ? 2 : 4; }

// The size of the fewest equal parts of `count` that are each at most `limit`.
inline uint32_t even_part(uint32_t count, uint32_t limit) {
  return core::ceil_div(count, core::ceil_div(count, limit));
}

// The widest packet that every tensor of the call allows, in elements.
int packet_width(const core::Job& job);
bool has_only_short_results(const core::Job& job);  // of 16 bits or fewer
uint64_t heads_of_a_token(const core::Problem& problem);

struct Tiling {
  uint32_t turning_units;
  uint32_t heads_per_thread;
  uint32_t block_rows;
  core::Divider row_blocks_along_x;
  uint32_t first_row[core::kOperandCount];

  uint32_t sums_at;  // bytes into shared memory, where the coefficients come first

  bool has_norm;
  bool sums_across_heads;
  bool coarse_turns;  // no result has more than 16 bits
  // A thread along x has one whole unit of the window, or of a v that is cut in the same way. With
  // a norm, x is padded to a power of two, and the last threads may have none.
  bool regular;

  uint32_t other_packets[core::kOperandCount];  // outside the window
  core::Divider block_units;                    // in one block of the window

  // One block must own all the values under a norm's root. If they outnumber its threads, it walks
  // through them in this many steps.
  uint32_t unit_steps;
  uint32_t row_steps;
};

struct Plan {
  int width;  // elements in a packet
  LaunchShape shape;
  Tiling tiling;
};

// The job must have at least one token and one head.
Plan plan_rotation(const core::Job& job, const DeviceTraits& device);
Plan plan_norm_backward(const core::Job& job, const core::NormBackward& backward,
                        const DeviceTraits& device);

}  // namespace ropekit::cuda
