// Admits the tensors of one call, and refuses writes that may overlap. The test is cheap and
// conservative: what it accepts is safe.
#pragma once

#include <array>

#include "core/tensors.hpp"

namespace ropekit::core {

// The same elements, in the same order.
bool identical(const ropekit_tensor& a, const ropekit_tensor& b);

class Accesses {
 public:
  explicit Accesses(ropekit_device device) : device_(device) {}

  // Both run check_tensor. The tensor must outlive this object.
  void reads(const ropekit_tensor& tensor, const char* name, const TypeSet& types);
  void writes(const ropekit_tensor& tensor, const char* name, const TypeSet& types);
  // `output` has the shape of `input`, and any storage type. It may be identical to `input`, which
  // is then written in place. Returns whether it is.
  bool transforms(const ropekit_tensor& input, const char* input_name, const ropekit_tensor& output,
                  const char* output_name);

  void refuse_overlaps() const;
  // For tensors whose size is only an upper bound: tests only the first index along `dim`.
  void shorten_to_first_index(const ropekit_tensor& tensor, int dim = 0);

 private:
  struct Access {
    const ropekit_tensor* tensor;
    const char* name;
    ByteRange range;
    bool written;
    int shortened_dim;
  };
  static bool interleave(const Access& a, const Access& b);

  ropekit_device device_;
  std::array<Access, 40> accesses_;
  size_t count_ = 0;
};

}  // namespace ropekit::core
