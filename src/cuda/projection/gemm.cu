// CUTLASS's main loop, with the epilogue of epilogue.hpp.
#define CUTLASS_ENABLE_GDC_FOR_SM90  // its kernels then wait for earlier ones, as Launcher needs

#include "cuda/projection/epilogue.hpp"
#include "cuda/projection/gemm.hpp"
#include "cuda/projection/scheduler.cuh"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "cutlass/version.h"
#include "ropekit/epilogue.hpp"

namespace ropekit::gpu {
namespace {

constexpr int kTileDepth = 64;  // one 128-byte swizzle span of shared memory
constexpr int kBarrierBytes = 1024;

template <class T, int kHeadSize>
struct Gemm {
  static constexpr Tile kTile = tile_for(kHeadSize);
  using Element =
      std::conditional_t<std::is_same_v<T, device::BFloat16>, cutlass::bfloat16_t, cutlass::half_t>;
  using Cluster =
      cute::Shape<cute::Int<kTile.cluster_rows>, cute::Int<kTile.cluster_columns>, cute::_1>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor, 8,
      Element, cutlass::layout::ColumnMajor, 8, float,
      cute::Shape<cute::Int<kTile.rows>, cute::Int<kTile.columns>, cute::Int<kTileDepth>>, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<kBarrierBytes>,
      cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
  // A struct of its own keeps CUTLASS's long template arguments out of the kernel's name.
  struct Kernel
      : cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                             epilogue::Collective<ProjectionEpilogue<T, kHeadSize>>,
                                             InBands> {};
};

template <class Kernel, int kClusterRows, int kClusterColumns>
__global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
    __cluster_dims__(kClusterRows, kClusterColumns, 1)
        projection_kernel(const __grid_constant__ typename Kernel::Params params) {
  // The swizzle of a tile follows its address's bits.
  extern __shared__ __align__(1024) char tiles[];
  Kernel()(params, tiles);
}

template <class T, int kHeadSize>
const void* entry_of() {
  constexpr Tile kTile = tile_for(kHeadSize);
  return reinterpret_cast<const void*>(
      projection_kernel<typename Gemm<T, kHeadSize>::Kernel, kTile.cluster_rows,
                        kTile.cluster_columns>);
}

template <class T, int kHeadSize>
const bool kRegistered = register_kernel(entry_of<T, kHeadSize>(), /*needs_hopper=*/true);

template <class T, int kHeadSize>
void launch(const Launcher& launcher, const core::Job& job, const core::Projection& projection,
            const ProjectionPlan& plan) {
  using Kernel = typename Gemm<T, kHeadSize>::Kernel;
  using Element = typename Kernel::ElementA;
  static_assert(sizeof(typename Kernel::Params) <= 4096, "CUDA's limit on parameters");
  static_assert(Kernel::SharedStorageSize <=
                cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
  (void)kRegistered<T, kHeadSize>;

  const auto strides = [](int64_t row_bytes) {
    return typename Kernel::StrideA{row_bytes / int64_t{sizeof(Element)}, {}, 0};
  };
  const typename Kernel::ProblemShape shape{static_cast<int>(job.problem.tokens.count),
                                            static_cast<int>(channels_of(job.problem)),
                                            static_cast<int>(projection.hidden), 1};
  const typename Kernel::MainloopArguments matrices{
      reinterpret_cast<const Element*>(projection.x.data), strides(projection.x.inner),
      reinterpret_cast<const Element*>(projection.weight.data), strides(projection.weight.outer)};
  const typename Kernel::Params params{
      .mode = cutlass::gemm::GemmUniversalMode::kGemm,
      .problem_shape = shape,
      .mainloop = Kernel::CollectiveMainloop::to_underlying_arguments(shape, matrices, nullptr),
      .epilogue = {ProjectionArgs::of(job, projection, launcher.faults())},
      .scheduler = {{}, plan.order}};
  launcher.start(entry_of<T, kHeadSize>(),
                 {Kernel::TileScheduler::grid(plan.clusters),
                  {Kernel::MaxThreadsPerBlock},
                  Kernel::SharedStorageSize},
                 &params);
}

}  // namespace

const char* cutlass_version() {
  // CUTLASS's own getVersionString() is an unfilled template in its wheel.
  static const std::string version = std::to_string(CUTLASS_MAJOR) + '.' +
                                     std::to_string(CUTLASS_MINOR) + '.' +
                                     std::to_string(CUTLASS_PATCH);
  return version.c_str();
}

void launch_projection(const Launcher& launcher, const core::Job& job,
                       const core::Projection& projection, const ProjectionPlan& plan) {
  with_projection_types(job.problem,
                        [&]<class T, int kHeadSize>(T, std::integral_constant<int, kHeadSize>) {
                          launch<T, kHeadSize>(launcher, job, projection, plan);
                        });
}

}  // namespace ropekit::gpu
