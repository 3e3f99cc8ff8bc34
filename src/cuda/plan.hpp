// How a Job is laid over a grid. Planning is arithmetic on sizes, and makes no CUDA call.
//
// A head is cut into units of two packets. The units that turn come first, and then those that
// cover the channels outside the window. A row is a few consecutive heads of one operand.
//
//   threadIdx.x  a unit        blockIdx.z  further units
//   threadIdx.y  a row         blockIdx.y  further rows
//   threadIdx.z  a token       blockIdx.x  further tokens
//
// The threads that differ only in y turn the same pairs of the same token. They divide the work of
// finding those coefficients, and share them through shared memory.
#pragma once

#include "core/positions.hpp"

#ifndef K_HEADS
#define K_HEADS 2
#endif
#ifndef K_BLOCKS
#define K_BLOCKS 4
#endif
#ifndef K_FBLOCKS
#define K_FBLOCKS 4
#endif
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
inline constexpr uint32_t kForwardThreads = 256;
inline constexpr uint32_t kBackwardThreads = 384;
inline constexpr uint32_t kBackwardBlocks = 2;

// Narrow packets need more heads to keep as many bytes in flight.
constexpr int most_heads_per_thread(size_t packet_bytes, bool fused) {
  return packet_bytes >= 16 ? (fused ? 2 : K_HEADS) : 4;
}

struct Tiling {
  uint32_t turning_units;
  uint32_t heads_per_thread;
  uint32_t finder_rows;  // threads along y that only find coefficients
  uint32_t block_rows;   // the others
  uint32_t first_row[core::kOperandCount];

  // Byte offsets in shared memory, where the coefficients come first.
  uint32_t sums_at;
  uint32_t row_sums_at;

  bool has_norm;
  bool sums_across_heads;
  // Each thread along x has one whole unit of the window, or of a v that is cut in the same way.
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
