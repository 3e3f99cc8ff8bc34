// Whether a projection runs as one kernel, and with which tiles. This is arithmetic on sizes, and
// makes no CUDA call.
#pragma once

#include "core/projection.hpp"
#include "cuda/plan.hpp"

namespace ropekit::gpu {

// Two blocks form a cluster, and share the loads of the operand that their tiles have in common.
struct Tile {
  uint32_t rows;
  uint32_t columns;
  uint32_t cluster_rows;  // in tiles
  uint32_t cluster_columns;
};

// Two warp groups take tiles in turn, so one's epilogue runs beside the other's main loop. A tile
// holds whole heads, so those of 256 need a wide one. Both make a cluster of 128 x 256.
constexpr Tile tile_for(uint32_t head_size) {
  return head_size <= 128 ? Tile{128, 128, 1, 2} : Tile{64, 256, 2, 1};
}

// The order in which clusters take their tiles: down a band of a few columns, and then down the
// next. So those that run together cover a near square, which reads the least from memory. The last
// band may be narrower; CUTLASS's own swizzle would pad both sides, and compute the padding.
struct TileOrder {
  struct Place {
    uint32_t row;
    uint32_t column;
  };

  uint32_t count;
  uint32_t last_band;
  core::Divider band_size;
  core::Divider width;
  core::Divider last_width;

  static TileOrder of(uint32_t rows, uint32_t columns, uint32_t band_width);

  [[nodiscard]] ROPEKIT_INLINE Place at(uint32_t index) const {
    const uint32_t band = band_size.quotient(index);
    const uint32_t in_band = band_size.remainder(index);
    const core::Divider& across = band == last_band ? last_width : width;
    return {across.quotient(in_band), band * width.divisor + across.remainder(in_band)};
  }
};

struct ProjectionPlan {
  Tile tile;
  TileOrder order;    // of clusters
  uint32_t clusters;  // in the grid; each takes tiles until none is left
};

// The columns of the product.
uint32_t channels_of(const core::Problem& problem);

// Why the kernel cannot run this form of call, or null.
const char* unfused_form(const core::Problem& problem, const core::Projection& projection);

// For a form that the kernel can run.
ProjectionPlan plan_projection(const core::Problem& problem, const DeviceTraits& device);

// Whether the plan is clearly faster than a matrix product followed by the usual pass.
bool beats_two_steps(const ProjectionPlan& plan, const core::Problem& problem,
                     const core::Projection& projection, const DeviceTraits& device);

}  // namespace ropekit::gpu
