#include "engine/projection_case.hpp"

#include "engine/random_positions.hpp"
#include "ropekit/tensor.hpp"

namespace ropekit::test {
namespace {

class ProjectionDrawer : PositionDrawer {
 public:
  ProjectionDrawer(uint64_t seed, Size size) : PositionDrawer(seed, cuda_device()), size_(size) {}

  ProjectionCase draw() {
    is_usual_ = true;
    grain_ = 8;
    dtype_ = random_.pick({ROPEKIT_BFLOAT16, ROPEKIT_FLOAT16});
    call_.layout = random_.pick({ROPEKIT_THD, ROPEKIT_THD, ROPEKIT_BSHD});
    dims_ = Dims::of(call_.layout);
    draw_sizes();
    make_rope();
    draw_product();
    if (random_.percent(70)) draw_norm();
    draw_outputs();
    draw_places();
    result_.on_product = std::move(test_);
    return std::move(result_);
  }

 private:
  void draw_sizes() {
    const bool large = size_ == Size::large;
    const int64_t head_size = random_.pick({64, 128, 128, 256});
    const int64_t quarters = random_.percent(50) ? 4 : random_.between(0, 3);
    const int64_t start = random_.between(0, std::min<int64_t>(4 - quarters, 3)) * head_size / 4;
    window_ = {.pairing = random_.pick({ROPEKIT_HALF, ROPEKIT_INTERLEAVED}),
               .blocks = 1,
               .rotary_dim = quarters * head_size / 4,
               .rotary_offset = random_.percent(20) ? start - head_size : start};
    q_ = {random_.between(1, (large ? 1024 : 384) / head_size), head_size};
    k_ = v_ = {random_.between(1, 256 / head_size), head_size};

    const int64_t tokens =
        large ? random_.between(129, 700) : random_.between(2, random_.pick({12, 12, 12, 140}));
    batch_ = dims_.packed() ? 1 : random_.percent(20) ? tokens : random_.between(1, 2);
    length_ = tokens / batch_;
    sequences_ = batch_;
    hidden_ = 8 * random_.between(1, large ? random_.pick({9, 70}) : 2);
  }

  [[nodiscard]] Shape shape_with(HeadShape heads) const {
    Shape shape = token_shape(batch_, length_);
    shape.insert(shape.end(), {heads.count, heads.size});
    return shape;
  }

  // Fills the tensor with multiples of 1/16, and returns them in row-major order. None is 0, so no
  // sum is -0.
  std::vector<float> fill_coarsely(const ropekit_tensor& tensor) {
    std::vector<float> values;
    test_.memory.fill(tensor, [&] {
      return values.emplace_back(static_cast<float>(2 * random_.between(-16, 15) + 1) / 16);
    });
    return values;
  }

  void draw_product() {
    ropekit_projection& projection = result_.projection;
    const int64_t channels = (q_.count + 2 * k_.count) * q_.size;
    projection.q_heads = q_.count;
    projection.k_heads = k_.count;
    const std::vector<float> x =
        fill_coarsely(projection.x = place(dtype_, {batch_ * length_, hidden_}));
    const std::vector<float> weight =
        fill_coarsely(projection.weight = place(dtype_, {channels, hidden_}));
    const std::vector<float> bias = random_.percent(40)
                                        ? fill_coarsely(projection.bias = place(dtype_, {channels}))
                                        : std::vector<float>(channels);
    if (!dims_.packed()) {
      const int64_t step = projection.x.strides[0];
      const Device device = projection.x.device;
      projection.x = Tensor::strided(projection.x.data, DType{dtype_}, {batch_, length_, hidden_},
                                     {length_ * step, step, 1}, device);
    }

    const ropekit_tensor product =
        place(ROPEKIT_FLOAT32, shape_with({q_.count + 2 * k_.count, q_.size}));
    int64_t number = 0;
    test_.memory.fill(product, [&] {
      const float* row = &x[number / channels * hidden_];
      const int64_t channel = number++ % channels;
      return std::inner_product(row, row + hidden_, &weight[channel * hidden_], bias[channel]);
    });
    call_.q = slice(product, dims_.head, 0, q_.count);
    call_.k = slice(product, dims_.head, q_.count, k_.count);
    result_.v = slice(product, dims_.head, q_.count + k_.count, k_.count);
  }

  void draw_norm() {
    ropekit_norm& norm = arguments_.norm;
    norm.eps = random_.pick({1e-6, 0.25});
    norm.weight_offset = random_.pick({0.0, 0.0, 1.0});
    norm.over = ROPEKIT_OVER_HEAD;
    norm.kind = random_.percent(30) ? ROPEKIT_LAYER_NORM : ROPEKIT_RMS_NORM;
    const auto add = [&](HeadShape heads, ropekit_tensor& weight, ropekit_tensor& bias,
                         uint64_t without_weight) {
      const bool has_weight = random_.percent(85);
      const Shape shape =
          has_weight && random_.percent(25) ? Shape{heads.count, heads.size} : Shape{heads.size};
      if (has_weight) weight = filled(place(type_beside_data(), shape), 0.4, 1.6);
      if (!has_weight) norm.flags |= without_weight;
      if (random_.percent(25)) bias = filled(place(type_beside_data(), shape), -1, 1);
    };
    if (random_.percent(85)) add(q_, norm.q_weight, norm.q_bias, ROPEKIT_NORM_Q_WITHOUT_WEIGHT);
    add(k_, norm.k_weight, norm.k_bias, ROPEKIT_NORM_K_WITHOUT_WEIGHT);
  }

  void draw_outputs() {
    const auto add = [&](HeadShape heads, ropekit_tensor& out, double& scale,
                         ropekit_tensor& scales) {
      const bool converts = random_.percent(25);
      out = place(converts ? output_type() : dtype_, shape_with(heads));
      if (converts) draw_scale(scale, scales, heads.count);
    };
    add(q_, call_.q_out, call_.q_out_scale, call_.q_out_scales);
    if (random_.percent(60)) {
      call_.k_out = place(dtype_, shape_with(k_));
      arguments_.store.v = result_.v;
      add_store();
    } else {
      add(k_, call_.k_out, call_.k_out_scale, call_.k_out_scales);
      result_.projection.v_out = place(dtype_, shape_with(v_));
    }
  }

  Size size_;
  int64_t hidden_ = 0;
  ProjectionCase result_;
};

}  // namespace

ProjectionCase random_projection(uint64_t seed, Size size) {
  return ProjectionDrawer(seed, size).draw();
}

}  // namespace ropekit::test
