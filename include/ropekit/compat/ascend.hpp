// Ascend's ApplyRotaryPosEmb and Muls operators, on ropekit's CPU and CUDA kernels.
#pragma once

#include <memory>
#include <string_view>

#include "ropekit/compat/detail.hpp"

namespace ropekit::compat::ascend {

using aclnnStatus = int32_t;
inline constexpr aclnnStatus ACLNN_SUCCESS = 0;
inline constexpr aclnnStatus ACLNN_ERR_PARAM_NULLPTR = 161001;
inline constexpr aclnnStatus ACLNN_ERR_PARAM_INVALID = 161002;
// CUDA failed, memory ran out, or an earlier call on this GPU met a bad index.
inline constexpr aclnnStatus ACLNN_ERR_RUNTIME_ERROR = 361001;

// A checked call, waiting to be run. It holds copies of the views, and none of the data.
struct aclOpExecutor;

namespace detail {

using namespace compat::detail;

// The engine's [batch or 1, rows, w], from a table in the data's layout with one head.
inline Tensor table(const Tensor& values, const char* name, const Tensor& q, int64_t layout) {
  require_one_type(q, present(values, name), name);
  const int batch = layout == ROPEKIT_SBHD ? 1 : 0;
  const int seq = layout == ROPEKIT_BSHD ? 1 : layout == ROPEKIT_BHSD ? 2 : 0;
  const int head = layout == ROPEKIT_BSHD || layout == ROPEKIT_SBHD ? 2 : 1;
  require(values.ndim == q.ndim && values.shape[head] == 1 && values.shape[seq] == q.shape[seq] &&
              (values.shape[batch] == 1 || values.shape[batch] == q.shape[batch]) &&
              values.shape[q.ndim - 1] > 0,
          name, " must have q's layout and tokens, one head, and q's batch or 1, but q is ",
          ShapeOf{q}, " and ", name, " is ", ShapeOf{values});
  return layout == ROPEKIT_THD ? keep_dims(values, {0, 2}) : keep_dims(values, {batch, seq, 3});
}

inline Problem rotary_pos_emb(const Tensor& q, const Tensor& k, const Tensor& cos,
                              const Tensor& sin, int64_t layout, std::string_view mode) {
  // ropekit_layout has Ascend's numbers.
  require(layout >= ROPEKIT_BSHD && layout <= ROPEKIT_THD,
          "layout must be 1 (bshd), 2 (sbhd), 3 (bhsd) or 4 (thd), but got ", layout);
  require(mode == "half" || mode == "interleave" || mode == "quarter",
          R"(rotary_mode must be "half", "interleave" or "quarter", but got ")", mode, '"');
  Problem problem(static_cast<ropekit_layout>(layout), mode == "interleave");
  problem.call.q = present(q, "q");
  problem.call.k = present(k, "k");
  const int ndim = layout == ROPEKIT_THD ? 3 : 4;
  require(q.ndim == ndim, "q must have ", ndim, " dimensions in layout ", layout,
          ", but has shape ", ShapeOf{q});
  problem.tables.cos = table(cos, "cos", q, layout);
  problem.tables.sin = table(sin, "sin", q, layout);
  problem.tables.window.rotary_dim = cos.shape[ndim - 1];
  problem.tables.window.blocks = mode == "quarter" ? 2 : 1;
  return problem;
}

// q and k are [B, S, heads, Dh], and the tables [S, Dh], all bfloat16.
inline Problem whole_heads(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  shaped(q, "q", {kAny, kAny, kAny, kAny}, "[B, S, Nq, Dh]");
  require<ROPEKIT_INVALID_TYPE>(q.dtype == ROPEKIT_BFLOAT16, "q must be bfloat16, but is ",
                                ropekit_detail_dtype_name(q.dtype));
  Problem problem(ROPEKIT_BSHD, false);
  problem.call.q = q;
  problem.call.k = shaped(k, "k", {q.shape[0], q.shape[1], kAny, q.shape[3]}, "[B, S, Nk, Dh]");
  problem.tables.cos = shaped(cos, "cos", {q.shape[1], q.shape[3]}, "[S, Dh]");
  problem.tables.sin = shaped(sin, "sin", {q.shape[1], q.shape[3]}, "[S, Dh]");
  require_one_type(q, cos, "cos");
  require_one_type(q, sin, "sin");
  return problem;
}

inline Problem whole_heads(Device device, void* q, int64_t B, int64_t S, int64_t Nq, int64_t Dh,
                           void* k, int64_t Nk, const void* cos, const void* sin) {
  require_not_negative({{"B", B}, {"S", S}, {"Nq", Nq}, {"Dh", Dh}, {"Nk", Nk}});
  return whole_heads(
      {q, DType::bfloat16, {B, S, Nq, Dh}, device}, {k, DType::bfloat16, {B, S, Nk, Dh}, device},
      {cos, DType::bfloat16, {S, Dh}, device}, {sin, DType::bfloat16, {S, Dh}, device});
}

inline int64_t scratch_size(const Problem& problem) {
  const int64_t* q = problem.call.q.shape;
  const char* name = "B * S * max(Nq, Nk) * Dh";
  return product(product(q[0], q[1], name),
                 product(std::max(q[2], problem.call.k.shape[2]), q[3], name), name);
}

// The engine checks the arguments, and takes no part in the rotation.
inline void run_manual(Problem problem, const Tensor& scratch, Stream stream) {
  problem.validate();
  const int64_t size = scratch_size(problem);
  require_one_type(problem.call.q, present(scratch, "scratch"), "scratch");
  require(scratch.ndim == 1 && scratch.shape[0] >= size && (scratch.strides[0] == 1 || size == 0),
          "scratch must be flat and dense, with at least ", size, " elements, but has shape ",
          ShapeOf{scratch});
  problem.call.stream = stream.handle;
  ropekit::detail::throw_if_failed(
      ropekit_detail_rope_manual(&problem.tables, &problem.call, &scratch));
}

template <class T>
T* not_null(T* pointer, const char* name) {
  if (pointer == nullptr) throw NullPointer(name);
  return pointer;
}

template <class Body>
aclnnStatus status_of(const Body& body) {
  const auto report = [](const std::exception& error, aclnnStatus status) {
    ropekit_detail_set_last_error(error.what());
    return status;
  };
  try {
    body();
    return ACLNN_SUCCESS;
  } catch (const NullPointer& error) {
    return report(error, ACLNN_ERR_PARAM_NULLPTR);
  } catch (const Error& error) {
    const bool bad_argument = error.status() <= ROPEKIT_OUT_OF_RANGE;
    return report(error, bad_argument ? ACLNN_ERR_PARAM_INVALID : ACLNN_ERR_RUNTIME_ERROR);
  } catch (const std::exception& error) {
    return report(error, ACLNN_ERR_RUNTIME_ERROR);
  }
}

}  // namespace detail

struct aclOpExecutor : detail::Problem {};

// ---- Plan, then run -----------------------------------------------------------------------------

// Plans to rotate q and k in place. layout is 1 (bshd), 2 (sbhd), 3 (bhsd) or 4 (thd). The
// per-channel tables have the data's layout and type, one head, and a batch of B or 1. rotary_mode
// is "half", "interleave" or "quarter". The workspace is always empty.
inline aclnnStatus aclnnApplyRotaryPosEmbV2GetWorkspaceSize(const Tensor* q, const Tensor* k,
                                                            const Tensor* cos, const Tensor* sin,
                                                            int64_t layout, const char* rotary_mode,
                                                            uint64_t* workspace_size,
                                                            aclOpExecutor** executor) {
  using detail::not_null;
  return detail::status_of([&] {
    not_null(workspace_size, "workspace_size");
    not_null(executor, "executor");
    const detail::Problem problem =
        detail::rotary_pos_emb(*not_null(q, "q"), *not_null(k, "k"), *not_null(cos, "cos"),
                               *not_null(sin, "sin"), layout, not_null(rotary_mode, "rotary_mode"));
    problem.validate();
    *executor = new aclOpExecutor{problem};
    *workspace_size = 0;
  });
}

inline aclnnStatus aclnnApplyRotaryPosEmbGetWorkspaceSize(const Tensor* q, const Tensor* k,
                                                          const Tensor* cos, const Tensor* sin,
                                                          int64_t layout, uint64_t* workspace_size,
                                                          aclOpExecutor** executor) {
  return aclnnApplyRotaryPosEmbV2GetWorkspaceSize(q, k, cos, sin, layout, "half", workspace_size,
                                                  executor);
}

// One launch. It frees the executor, whether or not it succeeds.
inline aclnnStatus aclnnApplyRotaryPosEmbV2(void* /*workspace*/, uint64_t /*workspace_size*/,
                                            aclOpExecutor* executor, Stream stream) {
  const std::unique_ptr<aclOpExecutor> owner(executor);
  return detail::status_of([&] { detail::not_null(executor, "executor")->run(stream); });
}

inline aclnnStatus aclnnApplyRotaryPosEmb(void* workspace, uint64_t workspace_size,
                                          aclOpExecutor* executor, Stream stream) {
  return aclnnApplyRotaryPosEmbV2(workspace, workspace_size, executor, stream);
}

// Frees a plan that was not run.
inline aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return detail::status_of([&] { delete detail::not_null(executor, "executor"); });
}

inline const char* aclGetRecentErrMsg() { return ropekit_last_error(); }

// ---- One call. These throw Error ----------------------------------------------------------------

// Rotates dense bfloat16 q [B, S, Nq, Dh] and k [B, S, Nk, Dh] in place, with half pairing and
// per-channel tables [S, Dh], in one launch. `stream` says where the pointers point.
inline void apply_rope_fused(Stream stream, void* q, int64_t B, int64_t S, int64_t Nq, int64_t Dh,
                             void* k, int64_t Nk, const void* cos, const void* sin) {
  detail::whole_heads(stream.device, q, B, S, Nq, Dh, k, Nk, cos, sin).run(stream);
}

// The same from eight element-wise launches, as a cross-check. It also rounds x * cos to bfloat16.
// scratch holds B * S * max(Nq, Nk) * Dh elements.
inline void apply_rope_manual(Stream stream, void* q, int64_t B, int64_t S, int64_t Nq, int64_t Dh,
                              void* k, int64_t Nk, const void* cos, const void* sin,
                              void* scratch) {
  const detail::Problem problem =
      detail::whole_heads(stream.device, q, B, S, Nq, Dh, k, Nk, cos, sin);
  detail::run_manual(
      problem, {scratch, DType::bfloat16, {detail::scratch_size(problem)}, stream.device}, stream);
}

// out = x * scalar, with the product in float32. out has the shape and type of x, and may be x.
inline void muls(const Tensor& x, float scalar, const Tensor& out, Stream stream = {}) {
  ropekit::detail::throw_if_failed(
      ropekit_detail_muls(&x, scalar, &out, stream.device, stream.handle));
}

}  // namespace ropekit::compat::ascend
