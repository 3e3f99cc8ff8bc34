// The attention prologue as the epilogue of a CUTLASS GEMM on Hopper: the projection's bias, the
// norm, the rotation and the cache write, on the float32 accumulators.
//
//   using Epilogue = ropekit::epilogue::Collective<ropekit::epilogue::Qkv<__nv_bfloat16, 128>>;
//   using Kernel = cutlass::gemm::kernel::GemmUniversal<Shape, Mainloop, Epilogue>;
//
// It is header-only C++17, for CUTLASS 4.2's ping-pong and cooperative kernels. docs/projection.md
// has the rules.
#pragma once

#include "cute/tensor.hpp"
#include "cutlass/epilogue/collective/detail.hpp"
#include "cutlass/epilogue/thread/linear_combination.h"
#include "ropekit/epilogue/tile.hpp"

namespace ropekit::epilogue {
namespace detail {

struct WarpQuad {
  uint32_t lane;

  template <class Value>
  [[nodiscard]] ROPEKIT_INLINE Value read(Value value, [[maybe_unused]] uint32_t from) const {
#if defined(__CUDA_ARCH__)
    value = __shfl_sync(~0U, value, static_cast<int>(from), 4);
#endif
    return value;
  }
};

// CUTLASS's interface for an epilogue that stores from registers.
template <class Function>
class FromRegisters {
 public:
  using Arguments = Function;
  using Params = Function;
  struct SharedStorage {};

  // The kernels ask for these. There is no C and no D.
  using ElementC = float;
  using ElementD = float;
  using StrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using StrideD = StrideC;
  using ThreadEpilogueOp = cutlass::epilogue::thread::LinearCombination<float, 1>;

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }
  template <class... Unused>
  static cutlass::Status initialize_workspace(const Unused&...) {
    return cutlass::Status::kSuccess;
  }
  template <class Shape>
  static bool can_implement(const Shape& shape, const Arguments& function) {
    return cute::get<3>(cute::append<4>(shape, 1)) == 1 && function.fits(cute::get<1>(shape));
  }

  CUTLASS_HOST_DEVICE explicit FromRegisters(const Params& function) : function_(function) {}

  template <class Shape, class TileShape, class TileIndex, class Accumulators, class TiledMma,
            class Residue>
  CUTLASS_DEVICE void operator()(Shape shape, TileShape tile_shape, TileIndex tile_index,
                                 Accumulators& accumulators, TiledMma mma, Residue, int thread,
                                 char*) const {
    using cute::get;
    constexpr int kRows = cute::size<0>(TileShape{});
    constexpr int kColumns = cute::size<1>(TileShape{});
    constexpr int kMmas = decltype(cute::size<1>(accumulators))::value;
    static_assert(
        cute::is_same_v<typename TiledMma::AtomLayoutC_TV, cute::GMMA::CLayout_64xN<kColumns>>,
        "one wgmma instruction must span the tile's columns");
    static_assert(cute::is_same_v<decltype(cute::coalesce(accumulators.layout())),
                                  cute::Layout<cute::Int<kMmas * kColumns / 2>, cute::_1>>);

    const auto places = mma.get_thread_slice(thread).partition_C(
        cute::make_identity_tensor(cute::take<0, 2>(tile_shape)));
    const ThreadTile<kMmas, kColumns> tile{
        static_cast<uint32_t>(get<0>(tile_index) * kRows + get<0>(places(0))), kRows / kMmas,
        static_cast<uint32_t>(get<1>(tile_index) * kColumns), static_cast<uint32_t>(get<0>(shape))};
    function_(tile, &accumulators(0), WarpQuad{static_cast<uint32_t>(thread) % 4});
  }

 protected:
  const Function& function_;
};

}  // namespace detail

// The collective epilogue that runs a Function, such as a Qkv. Its Arguments are that Function. It
// takes no shared memory.
template <class Function>
class Collective : public cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
                       detail::FromRegisters<Function>> {
 public:
  using Base = cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
      detail::FromRegisters<Function>>;
  using Base::Base;

  // The kernel has a warp that would load C. Here it prefetches, and nothing waits for it.
  CUTLASS_DEVICE bool is_producer_load_needed() const { return true; }

  template <class Pipeline, class State, class Shape, class TileShape, class TileIndex,
            class TiledMma, class... Unused>
  CUTLASS_DEVICE State load(Pipeline, State state, Shape shape, TileShape, TileIndex tile_index,
                            TiledMma, int lane, const Unused&...) const {
    constexpr int kRows = cute::size<0>(TileShape{});
    constexpr int kColumns = cute::size<1>(TileShape{});
    const int first_row = cute::get<0>(tile_index) * kRows;
    const int rows = cute::max(cute::min(cute::get<0>(shape) - first_row, int{kRows}), 0);
    this->function_.prefetch({static_cast<uint32_t>(first_row), static_cast<uint32_t>(rows),
                              static_cast<uint32_t>(cute::get<1>(tile_index) * kColumns), kColumns},
                             static_cast<uint32_t>(lane));
    return state;
  }
};

}  // namespace ropekit::epilogue
