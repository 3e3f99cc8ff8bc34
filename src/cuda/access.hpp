// What the types, strides and alignment of a call's tensors allow a kernel to assume.
#pragma once

#include "core/problem.hpp"

namespace ropekit::gpu {

class AccessPattern {
 public:
  explicit AccessPattern(const core::Problem& problem);

  // A further tensor that is moved in Fragments.
  void add_data(const core::View& view);

  // The widest Vec that is compiled and that every tensor allows, in elements. The order of a
  // norm's sums follows from it, so with a norm only the sizes count, and not the addresses or
  // strides.
  [[nodiscard]] int width() const;
  // kFloat32Parameters and kGenericLayout, where they apply to a kernel with Vecs of `width`.
  [[nodiscard]] core::Features features(int width) const;
  // Whether the tables can be read in Vecs of `width` too.
  [[nodiscard]] bool tables_allow(int width) const;

 private:
  void must_divide(int64_t elements) { size_bits_ |= static_cast<uint64_t>(elements); }
  void must_align(const void* data, int32_t dtype, int64_t strides, int64_t channel_stride);
  void add_strides(const core::View& view);
  void add_parameter(const core::SharedValues& values);
  void generic_unless(bool condition) { features_ |= condition ? 0 : core::kGenericLayout; }
  [[nodiscard]] bool is_own_or_float32(int32_t dtype) const;

  const core::Problem& problem_;
  // Each is the bitwise or of element counts that a width should divide.
  uint64_t size_bits_ = 0;
  uint64_t address_bits_ = 0;
  core::Features features_ = 0;
};

}  // namespace ropekit::gpu
