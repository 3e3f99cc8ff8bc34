// ropekit in C++20: the C ABI with exceptions, and with no struct_size to fill in.
//
//   ropekit::Rope rope({.head_dim = 128, .theta = 1e6});
//   ropekit::Tensor q(data, ropekit::DType::bfloat16, {tokens, heads, 128});
//   ropekit::apply(rope, {.q = q, .offset = 4096});
//
// ropekit.h describes the fields.
#pragma once

#include "ropekit/error.hpp"
#include "ropekit/rope.hpp"
#include "ropekit/ropekit.h"
#include "ropekit/tensor.hpp"

namespace ropekit {
namespace detail {

template <class Struct>
Struct sized(Struct value) {
  value.struct_size = sizeof value;
  return value;
}

// Passes `function` a pointer to the call, with every struct_size set.
template <class Function>
void invoke(ropekit_call& call, const Function& function) {
  ropekit_norm norm;
  ropekit_store store;
  call.struct_size = sizeof call;
  if (call.norm != nullptr) call.norm = &(norm = sized(*call.norm));
  if (call.store != nullptr) call.store = &(store = sized(*call.store));
  const ropekit_status status = function(&call);
  call.norm = nullptr;
  call.store = nullptr;
  throw_if_failed(status);
}

}  // namespace detail

inline void apply(ropekit_tables tables, ropekit_call call) {
  tables.struct_size = sizeof tables;
  detail::invoke(call, [&](auto* ready) { return ropekit_apply(&tables, ready); });
}

inline void apply(const Rope& rope, ropekit_call call) {
  detail::invoke(call, [&](auto* ready) { return ropekit_rope_apply(rope.handle(), ready); });
}

// Returns false, and does nothing, where the call must run as two steps.
[[nodiscard]] inline bool project(const Rope& rope, ropekit_projection projection,
                                  ropekit_call call) {
  projection.struct_size = sizeof projection;
  bool fused = true;
  detail::invoke(call, [&](auto* ready) {
    const ropekit_status status = ropekit_rope_project(rope.handle(), &projection, ready);
    fused = status != ROPEKIT_NOT_FUSED;
    return fused ? status : ROPEKIT_OK;
  });
  return fused;
}

inline void tables(const Rope& rope, const Tensor& positions, const Tensor& cos, const Tensor& sin,
                   int64_t seq_len = 0, void* stream = nullptr) {
  detail::throw_if_failed(
      ropekit_rope_tables(rope.handle(), &positions, seq_len, &cos, &sin, stream));
}

inline ropekit_device_frequencies device_frequencies(const Rope& rope, int64_t seq_len = 0) {
  ropekit_device_frequencies result;
  detail::throw_if_failed(ropekit_rope_device_frequencies(rope.handle(), seq_len, &result));
  return result;
}

inline void shift(const Rope& rope, ropekit_shift shift) {
  shift.struct_size = sizeof shift;
  detail::throw_if_failed(ropekit_rope_shift(rope.handle(), &shift));
}

inline size_t shift_workspace(ropekit_shift shift) {
  size_t bytes = 0;
  shift.struct_size = sizeof shift;
  detail::throw_if_failed(ropekit_rope_shift_workspace(&shift, &bytes));
  return bytes;
}

inline size_t norm_backward_workspace(ropekit_call call) {
  size_t bytes = 0;
  detail::invoke(call, [&](auto* ready) { return ropekit_norm_backward_workspace(ready, &bytes); });
  return bytes;
}

inline void norm_backward(ropekit_tables tables, ropekit_call call, ropekit_gradients gradients) {
  tables.struct_size = sizeof tables;
  gradients.struct_size = sizeof gradients;
  detail::invoke(call, [&](auto* ready) {
    return ropekit_norm_backward(nullptr, &tables, ready, &gradients);
  });
}

inline void norm_backward(const Rope& rope, ropekit_call call, ropekit_gradients gradients) {
  gradients.struct_size = sizeof gradients;
  detail::invoke(call, [&](auto* ready) {
    return ropekit_norm_backward(rope.handle(), nullptr, ready, &gradients);
  });
}

inline void check(int32_t cuda_index = -1) { detail::throw_if_failed(ropekit_check(cuda_index)); }

inline void synchronize(int32_t cuda_index = -1) {
  detail::throw_if_failed(ropekit_synchronize(cuda_index));
}

inline void preload(int32_t cuda_index = -1) {
  detail::throw_if_failed(ropekit_preload(cuda_index));
}

inline void set_num_threads(int32_t count) {
  detail::throw_if_failed(ropekit_set_num_threads(count));
}

inline ropekit_info info() {
  auto result = detail::sized(ropekit_info{});
  detail::throw_if_failed(ropekit_get_info(&result));
  return result;
}

}  // namespace ropekit
