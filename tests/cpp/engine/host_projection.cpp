#include "engine/host_projection.hpp"

#include "core/tensors.hpp"
#include "cuda/projection/epilogue.hpp"
#include "engine/host_quad.hpp"

namespace ropekit::test {
namespace {

template <class T, int kHeadSize>
class HostGemm {
 public:
  HostGemm(const core::Job& job, const core::Projection& projection, gpu::FaultRecord& faults)
      : projection_(projection),
        rows_(job.problem.tokens.count),
        columns_(gpu::channels_of(job.problem)),
        epilogue_{gpu::ProjectionArgs::of(job, projection, &faults)} {}

  // A warp has 16 of an instruction's 64 rows. A tile is kMmas instructions.
  void run_tile(uint32_t first_row, uint32_t first_column) {
    for (uint32_t warp = 0; warp < 4; ++warp) {
      // One warp past the end is enough to see that such warps store nothing.
      if (first_row + 16 * warp >= rows_ + 16) return;
      for (uint32_t quad = 0; quad < 8; ++quad) {
        const epilogue::ThreadTile<kMmas, kColumns> tile{first_row + 16 * warp + quad, 64,
                                                         first_column, rows_};
        quad_.run([&](const HostQuad::Lane& lane) {
          std::array<float, size_t{kMmas} * kColumns / 2> accumulators{};
          float* next = accumulators.data();
          // The layout of wgmma's result in PTX's manual.
          for (uint32_t mma = 0; mma < kMmas; ++mma) {
            for (uint32_t i = 0; i < kColumns / 2; ++i) {
              *next++ = product(tile.first_row + 64 * mma + i / 2 % 2 * 8,
                                first_column + i / 4 * 8 + 2 * lane.lane + i % 2);
            }
          }
          epilogue_(tile, accumulators.data(), lane);
        });
      }
    }
  }

 private:
  static constexpr int kMmas = gpu::tile_for(kHeadSize).rows / 64;
  static constexpr int kColumns = gpu::tile_for(kHeadSize).columns;

  // Past the edges, the GPU's loads give zeros.
  [[nodiscard]] float product(uint32_t row, uint32_t column) const {
    if (row >= rows_ || column >= columns_) return 0;
    const auto* x = reinterpret_cast<const T*>(projection_.x.at({0, row}));
    const auto* weight = reinterpret_cast<const T*>(projection_.weight.at({column, 0}));
    float sum = 0;
    for (int64_t i = 0; i < projection_.hidden; ++i)
      sum += device::widen(x[i]) * device::widen(weight[i]);
    return sum;
  }

  const core::Projection& projection_;
  uint32_t rows_;
  uint32_t columns_;
  gpu::ProjectionEpilogue<T, kHeadSize> epilogue_;
  HostQuad quad_;
};

}  // namespace

gpu::FaultRecord project_on_host(const core::Job& job, const core::Projection& projection,
                                 const gpu::ProjectionPlan& plan) {
  gpu::FaultRecord faults{};
  gpu::with_projection_types(
      job.problem, [&]<class T, int kHeadSize>(T, std::integral_constant<int, kHeadSize>) {
        HostGemm<T, kHeadSize> gemm(job, projection, faults);
        const gpu::Tile& tile = plan.tile;
        for (uint32_t index = 0; index < plan.order.count; ++index) {
          const gpu::TileOrder::Place place = plan.order.at(index);
          for (uint32_t block = 0; block < tile.cluster_rows * tile.cluster_columns; ++block) {
            const uint32_t row =
                (place.row * tile.cluster_rows + block % tile.cluster_rows) * tile.rows;
            const uint32_t column =
                (place.column * tile.cluster_columns + block / tile.cluster_rows) * tile.columns;
            gemm.run_tile(row, column);
          }
        }
      });
  return faults;
}

}  // namespace ropekit::test
