// One call of ropekit_rope_project, as data.
//
// x, the weight and the bias have so few bits that their product is exact in float32. So the
// projection must give what the reference gives for a plain call on that product, and any rounding
// before the last one shows.
#pragma once

#include "engine/expectation.hpp"

namespace ropekit::test {

struct ProjectionCase {
  Case on_product;  // its q, k and v are float32
  ropekit_tensor v{};
  ropekit_projection projection{.struct_size = sizeof(ropekit_projection)};

  [[nodiscard]] Expectation expectation() const {
    Expectation expected = expect(on_product);
    if (!given(projection.v_out)) {
      expected.forget(on_product.arguments.call.k_out);  // with a store, a projection has none
      return expected;
    }
    for_each_index(v, [&](const Index& index) {
      expected.holds(projection.v_out, index, {on_product.memory.get(v, index)});
    });
    return expected;
  }
};

// Always of a form that the kernel can run. A large one has several rows and columns of tiles.
ProjectionCase random_projection(uint64_t seed, Size size);

}  // namespace ropekit::test
