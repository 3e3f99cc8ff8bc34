// A TileOrder as the tile scheduler of a persistent CUTLASS kernel. blockIdx.x counts the clusters,
// and within one the blocks along the rows; blockIdx.y counts those along the columns.
#pragma once

#include "cuda/projection/plan.hpp"
#include "cutlass/gemm/kernel/tile_scheduler.hpp"

namespace ropekit::gpu {

template <class Cluster>
class BandScheduler : public cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
 public:
  // The functions that this inherits take the base's parameters, and ignore them.
  struct Params : PersistentTileSchedulerSm90::Params {
    TileOrder order;
  };

  static Dim3 grid(uint32_t clusters) { return {clusters * kRows, kColumns}; }

  CUTLASS_DEVICE explicit BandScheduler(const Params& params)
      : order_(params.order), index_(blockIdx.x / kRows) {}

  CUTLASS_DEVICE WorkTileInfo get_current_work() const {
    const TileOrder::Place place = order_.at(index_);
    return {static_cast<int32_t>(place.row * kRows + blockIdx.x % kRows),
            static_cast<int32_t>(place.column * kColumns + blockIdx.y), 0, index_ < order_.count};
  }
  CUTLASS_DEVICE WorkTileInfo initial_work_tile_info(Cluster) const { return get_current_work(); }

  CUTLASS_DEVICE void advance_to_next_work(uint32_t steps = 1) { index_ = after(steps); }
  CUTLASS_DEVICE bool is_last_tile(const WorkTileInfo&, uint32_t steps = 1) const {
    return after(steps) >= order_.count;
  }
  template <class... Unused>
  CUTLASS_DEVICE auto fetch_next_work(const Unused&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }

 private:
  static constexpr uint32_t kRows = cute::size<0>(Cluster{});
  static constexpr uint32_t kColumns = cute::size<1>(Cluster{});

  CUTLASS_DEVICE uint32_t after(uint32_t steps) const {
    return index_ + steps * (gridDim.x / kRows);
  }

  const TileOrder& order_;
  uint32_t index_;
};

struct InBands {};

}  // namespace ropekit::gpu

template <class Arch, class TileShape, class Cluster, uint32_t kStages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<ropekit::gpu::InBands, Arch, TileShape,
                                                            Cluster, kStages> {
  using Scheduler = ropekit::gpu::BandScheduler<Cluster>;
};
