// What C++ programs may rely on. A break stops this file from compiling, and then needs an upgrade
// step in the changelog. tests/python/public_api.txt does the same for C, Python and the commands.
#include <concepts>

#include "ropekit/compat/aiter.hpp"
#include "ropekit/compat/ascend.hpp"
#include "ropekit/compat/cambricon.hpp"
#include "ropekit/elementwise.hpp"
#include "ropekit/ropekit.hpp"

namespace ropekit::test::released {

using std::same_as;

static_assert(std::derived_from<Tensor, ropekit_tensor> && same_as<Device, ropekit_device>);
static_assert(requires(ropekit_tensor view, const void* data, DType type, int64_t size) {
  Tensor();
  Tensor(view);
  Tensor(data, type, {size, size});
  Tensor(data, type, {size, size}, cuda_device());
  { Tensor::strided(data, type, {size}, {size}) } -> same_as<Tensor>;
  Tensor::strided(data, type, {size}, {size}, cpu_device);
  Stream{.device = cuda_device(1), .handle = nullptr};
});

constexpr bool numbered_from_one(std::initializer_list<DType> types) {
  int32_t number = 0;
  return std::ranges::all_of(types, [&](DType type) { return type == DType{++number}; });
}
static_assert(numbered_from_one({DType::float32, DType::float16, DType::bfloat16, DType::float64,
                                 DType::int32, DType::int64, DType::float8_e4m3, DType::float8_e5m2,
                                 DType::int16, DType::complex32, DType::complex64}));

static_assert(std::derived_from<Error, std::runtime_error>);
static_assert(requires(const Error error, std::string message) {
  throw Error(ROPEKIT_INVALID_VALUE, message);
  { error.status() } -> same_as<ropekit_status>;
});

static_assert(std::copyable<Rope>);
static_assert(requires(const Rope rope, ropekit_rope_settings settings, std::filesystem::path path,
                       std::string_view text, std::vector<int64_t> widths) {
  Rope(settings);
  { Rope::axial(widths) } -> same_as<Rope>;
  Rope::axial(widths, 100.0, ROPEKIT_HALF, 2);
  { Rope::from_config(path) } -> same_as<Rope>;
  Rope::from_config(path, ConfigOptions{.layer_type = "", .overrides = ""});
  { Rope::from_config_text(text) } -> same_as<Rope>;
  Rope::from_config_text(text, ConfigOptions{});
  { rope.handle() } -> same_as<const ropekit_rope*>;
  { rope.head_dim() } -> same_as<int64_t>;
  { rope.rotary_dim() } -> same_as<int64_t>;
  { rope.rotary_offset() } -> same_as<int64_t>;
  { rope.blocks() } -> same_as<int32_t>;
  { rope.pairing() } -> same_as<ropekit_pairing>;
  { rope.axes() } -> same_as<std::span<const int32_t>>;
  { rope.needs_seq_len() } -> same_as<bool>;
  { rope.attention_factor() } -> same_as<double>;
  { rope.softmax_factor() } -> same_as<double>;
  { rope.frequencies() } -> same_as<std::vector<double>>;
  rope.frequencies(4096);
});

static_assert(requires(const Rope rope, ropekit_projection projection, ropekit_call call) {
  { ropekit::project(rope, projection, call) } -> same_as<bool>;
});

static_assert(requires(const Rope rope, const Tensor x, ropekit_tables given, ropekit_call call,
                       ropekit_shift keys, ropekit_gradients gradients, void* stream) {
  ropekit::apply(given, call);
  ropekit::apply(rope, call);
  ropekit::tables(rope, x, x, x);
  ropekit::tables(rope, x, x, x, 4096, stream);
  ropekit::shift(rope, keys);
  { shift_workspace(keys) } -> same_as<size_t>;
  { ropekit::norm_backward_workspace(call) } -> same_as<size_t>;
  ropekit::norm_backward(given, call, gradients);
  ropekit::norm_backward(rope, call, gradients);
  ropekit::check();
  ropekit::check(0);
  ropekit::synchronize();
  ropekit::synchronize(0);
  ropekit::set_num_threads(2);
  { ropekit::info() } -> same_as<ropekit_info>;
});

namespace graphs {
using namespace elementwise;

struct Twice {
  ROPEKIT_OPERATION float operator()(float value) const { return 2 * value; }
};
using X = Cast<float, Input<0, BFloat16>>;
using Y = Bind<Twice, Neg<Sub<Add<Mul<X, Scalar<0>>, X>, Scalar<1, float>>>>;
using TwoResults = Graph<Cast<Float16, Y, Round::ties_to_even>, Y>;

static_assert(requires(const Tensor x, Stream stream) {
  run<TwoResults>(stream, {x, x}, {x}, 1.0F, 2.0F);
  Complex<Float16>{.real = {.bits = 0}, .imag = {.bits = 0}};
  BFloat16{.bits = 0};
});
static_assert(Round::none == Round{0} && Round::ties_to_even == Round{1} &&
              Round::ties_away == Round{4} && Round::toward_zero == Round{5});
}  // namespace graphs

namespace amd {
using namespace compat::aiter;

// The tensors, then what all sixteen end with.
template <class... Leading>
using Takes = void (*)(Leading..., int64_t, bool, bool, Stream);
using T = const Tensor&;
template <class Wanted, auto... functions>
constexpr bool kAre = (same_as<decltype(functions), Wanted> && ...);

static_assert(kAre<Takes<T, T, T>, rope_fwd_impl, rope_bwd_impl>);
static_assert(kAre<Takes<T, T, T, T>, rope_cached_fwd_impl, rope_cached_bwd_impl, rope_thd_fwd_impl,
                   rope_thd_bwd_impl>);
static_assert(
    kAre<Takes<T, T, T, T, T>, rope_2c_fwd_impl, rope_2c_bwd_impl, rope_cached_positions_fwd_impl>);
static_assert(kAre<Takes<T, T, T, T, T, T>, rope_cached_2c_fwd_impl, rope_cached_2c_bwd_impl,
                   rope_cached_positions_offsets_fwd_impl>);
static_assert(kAre<Takes<T, T, T, T, T, T, T>, rope_cached_positions_2c_fwd_impl>);
static_assert(kAre<Takes<T, T, T, T, T, T, T, T>, rope_cached_positions_offsets_2c_fwd_impl>);
static_assert(kAre<Takes<T, T, T, T, T, T, int64_t, int64_t>, rope_2d_fwd_impl, rope_2d_bwd_impl>);
}  // namespace amd

namespace mlu {
using namespace compat::cambricon;

static_assert(KernelStatus::KERNEL_STATUS_SUCCESS == KernelStatus{0} &&
              KernelStatus::KERNEL_STATUS_FAILED == KernelStatus{1});
static_assert(requires(Stream queue, void* out, const void* in, const int32_t* indices, int64_t n,
                       bool flag, DType type) {
  {
    invokeRotaryEmbedding(queue, out, in, in, in, indices, indices, n, n, n, n, n, n, n, n, n, n, n,
                          flag, flag, flag, type)
    } -> same_as<KernelStatus>;
  {
    invokeGlm6BRotaryEmbedding(queue, out, in, in, in, indices, indices, n, n, n, n, n, n, n, n, n,
                               n, n, flag, type)
    } -> same_as<KernelStatus>;
});
}  // namespace mlu

namespace npu {
using namespace compat::ascend;

static_assert(ACLNN_SUCCESS == 0 && ACLNN_ERR_PARAM_NULLPTR == 161001 &&
              ACLNN_ERR_PARAM_INVALID == 161002 && ACLNN_ERR_RUNTIME_ERROR == 361001);
static_assert(requires(const Tensor* x, int64_t n, uint64_t size, aclOpExecutor* plan, void* out,
                       const void* in, Stream stream) {
  { aclnnApplyRotaryPosEmbGetWorkspaceSize(x, x, x, x, n, &size, &plan) } -> same_as<aclnnStatus>;
  {
    aclnnApplyRotaryPosEmbV2GetWorkspaceSize(x, x, x, x, n, "half", &size, &plan)
    } -> same_as<aclnnStatus>;
  { aclnnApplyRotaryPosEmb(out, size, plan, stream) } -> same_as<aclnnStatus>;
  { aclnnApplyRotaryPosEmbV2(out, size, plan, stream) } -> same_as<aclnnStatus>;
  { aclDestroyAclOpExecutor(plan) } -> same_as<aclnnStatus>;
  { aclGetRecentErrMsg() } -> same_as<const char*>;
  apply_rope_fused(stream, out, n, n, n, n, out, n, in, in);
  apply_rope_manual(stream, out, n, n, n, n, out, n, in, in, out);
  muls(*x, 2.0F, *x);
  muls(*x, 2.0F, *x, stream);
});
}  // namespace npu

}  // namespace ropekit::test::released
