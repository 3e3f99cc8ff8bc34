// How a Job is laid over a grid. Planning is arithmetic on sizes, and makes no CUDA call.
//
// A head is cut into segments that are as wide as its window: first the window, then the other
// channels. A row of threads holds one segment of a few consecutive heads, and each of its threads
// holds one Fragment of each of those heads. The rows of q come first, then those of k and v.
//
//   a head of 256 channels that rotates 64    | window | other  | other  | other  |
//   row                                           0        1        2        3
//
//                 throughput and backward    decode
//   threadIdx.x   a fragment                 a fragment
//   threadIdx.y   a row                      a row
//   threadIdx.z   a token
//   blockIdx      further tokens and rows    the token and further rows
#pragma once

#include <optional>

#include "core/norm_backward.hpp"

namespace ropekit::gpu {

using namespace core::features;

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
  bool is_hopper = false;
};

inline constexpr uint32_t kWarp = 32;

// Launch bounds. They fix the registers of a thread, and so the bytes in flight on a
// multiprocessor.
inline constexpr uint32_t kThroughputThreads = 288;
inline constexpr uint32_t kThroughputBlocks = 3;
inline constexpr uint32_t kBackwardThreads = 320;
inline constexpr uint32_t kBackwardBlocks = 2;
inline constexpr uint32_t kDecodeThreads = 256;

inline constexpr int kDecodeWidth = 4;       // elements in a Vec
inline constexpr uint32_t kDecodeHeads = 2;  // for each thread, at most
inline constexpr uint32_t kDecodeMaxPairs = kDecodeWidth * kWarp;

// Narrow Vecs need more heads to keep as many bytes in flight.
constexpr int max_heads_per_thread(size_t vec_bytes) { return vec_bytes >= 16 ? 2 : 4; }

// How many values a row may leave in shared memory for a norm's sums.
constexpr uint32_t row_sum_slots(uint32_t heads_per_thread) {
  return heads_per_thread > 2 ? 2 * heads_per_thread : 4;
}

// They are read this many rows at a time, even past a block's last row.
inline constexpr int kTreeRows = 8;
constexpr uint32_t row_sum_pitch(uint32_t block_rows) { return block_rows + kTreeRows - 1; }

struct Tiling {
  uint32_t first_row[core::kOperandCount];
  uint32_t heads_per_thread;
  uint32_t lanes;      // along x that have data; a norm pads x to a power of two
  uint32_t sum_lanes;  // that add up a norm's sums by shuffles

  // With kSegments
  uint32_t segment_pairs;
  uint32_t window_segments;  // 0 without a window, and over 1 for a wide one
  uint32_t visited_unrotated[core::kOperandCount];
  core::Divider rows_per_head[core::kOperandCount];  // its segments, and any padding

  // With kRowSums: the rows of one norm group, which one block holds; and where the sums lie.
  uint32_t group_rows[core::kOperandCount];
  uint32_t sums_offset;

  // With kMultiPassNorm, a block takes its rows in this many steps, and they are all one norm
  // group.
  uint32_t steps;

  // Where memory holds a token's heads together, its further rows go along blockIdx.x. Blocks that
  // run at the same time then cover one stretch of memory, which is worth 3% of the bandwidth.
  core::Divider row_blocks_along_x;
};

struct Plan {
  core::Features features;  // the job's, and those that the plan adds
  int width;                // elements in a Vec
  LaunchShape shape;
  Tiling tiling;
};

bool has_work(const core::Problem& problem);

// The problem must have work. plan_decode gives nothing for a call that fills the GPU, or that the
// decode kernel cannot hold, and plan_tables_per_head nothing unless such tables can be read in
// Vecs.
std::optional<Plan> plan_decode(const core::Problem& problem, const DeviceTraits& device);
std::optional<Plan> plan_tables_per_head(const core::Problem& problem);
Plan plan_throughput(const core::Problem& problem, const DeviceTraits& device);
Plan plan_backward(const core::Problem& problem, const core::NormBackward& backward,
                   const DeviceTraits& device);

}  // namespace ropekit::gpu
