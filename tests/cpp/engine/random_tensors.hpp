// Draws tensors of any layout in a Case's memory.
#pragma once

#include <numeric>

#include "engine/case.hpp"

namespace ropekit::test {

// The one option of a simple call that has a kernel of its own.
enum class Form {
  none,
  axes,
  layer_norm,
  weight_per_head,
  norm_after,
  latent,
  float32_weights,
  tables_per_head,
  quantized
};

class TensorDrawer {
 protected:
  TensorDrawer(uint64_t seed, ropekit_device device) : random_(seed), device_(device) {}

  int32_t data_type() {
    return random_.pick({ROPEKIT_FLOAT32, ROPEKIT_FLOAT16, ROPEKIT_BFLOAT16, ROPEKIT_FLOAT64});
  }
  int32_t index_type() { return random_.pick({ROPEKIT_INT32, ROPEKIT_INT64}); }

  // The draw for an option that only the general kernels have, and for one that some fast ones
  // have.
  bool unusually(int chance) { return !is_usual_ && random_.percent(chance); }
  bool sometimes(int chance) {
    return form_ == Form::none && random_.percent(is_usual_ ? chance / 2 : chance);
  }

  // Lengths, strides and addresses are multiples of one grain, so that wide accesses are common.
  // Now and then a single one is not, and that alone must narrow the accesses.
  int64_t grain() { return unusually(1) ? random_.between(1, grain_) : grain_; }
  int64_t grains(int64_t least, int64_t most) {
    const int64_t unit = grain();
    return unit * random_.between(least, most);
  }

  // A view of fresh junk, with its dimensions in any order and direction, and maybe with gaps.
  ropekit_tensor place(int32_t dtype, const Shape& shape, bool gaps = true) {
    const auto ndim = static_cast<int32_t>(shape.size());
    ropekit_tensor tensor{.dtype = dtype, .ndim = ndim, .device = device_};
    std::vector<int> order(ndim);
    std::iota(order.rbegin(), order.rend(), 0);
    const bool wild = unusually(grain_ == 1 || is_integer(dtype) ? 25 : 1);
    if (wild || random_.percent(40)) random_.shuffle(std::span(order).subspan(wild ? 0 : 1));

    int64_t stride = wild && gaps ? random_.between(1, 2) : 1;
    int64_t origin = 0;
    int64_t elements = 1;
    for (const int dim : order) {
      const int64_t span = stride * std::max<int64_t>(shape[dim] - 1, 0);
      const bool reversed = (wild || dim != ndim - 1) && unusually(8);
      tensor.shape[dim] = shape[dim];
      tensor.strides[dim] = reversed ? -stride : stride;
      origin += reversed ? span : 0;
      elements += span;
      stride += span;
      if (gaps && random_.percent(20)) stride += grains(1, 3);
    }
    const int64_t bytes = bytes_of(dtype);
    const int64_t skew = grains(0, 7) * bytes;
    const int64_t used = element_count(tensor) > 0 ? elements * bytes : 0;
    set_offset(tensor, test_.memory.reserve(used, skew, random_) + origin * bytes);
    return tensor;
  }

  // A tensor that is only read may be an expanded view.
  ropekit_tensor maybe_expanded(ropekit_tensor tensor) {
    if (random_.percent(8)) tensor.strides[random_.between(0, tensor.ndim - 1)] = 0;
    return tensor;
  }

  ropekit_tensor filled(const ropekit_tensor& tensor, double least, double most) {
    test_.memory.fill(tensor, [&] { return random_.real(least, most); });
    return tensor;
  }

  ropekit_tensor integers(int32_t dtype, const Shape& shape, int64_t least, int64_t most) {
    const ropekit_tensor tensor = maybe_expanded(place(dtype, shape));
    test_.memory.fill(tensor, [&] { return static_cast<double>(random_.between(least, most)); });
    return tensor;
  }

  void spoil_one(const ropekit_tensor& tensor, double value) {
    if (element_count(tensor) == 0) return;
    test_.memory.set(tensor, nth_index(tensor, random_.between(0, element_count(tensor) - 1)),
                     value);
  }

  double far_index(int32_t dtype) {
    return dtype == ROPEKIT_INT32 ? 0x1p31 - 1 : random_.pick({0x1p32, 0x1p32 + 1, 0x1p52});
  }

  Random random_;
  Case test_;
  int64_t grain_ = 1;
  bool is_usual_ = false;   // like the call of a real model
  bool is_simple_ = false;  // and with few options at once, as the leanest kernels need
  Form form_ = Form::none;

 private:
  ropekit_device device_;
};

}  // namespace ropekit::test
