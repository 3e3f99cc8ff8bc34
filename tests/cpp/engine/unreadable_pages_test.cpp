// A vector loop that reads past the end of a row crashes here, even without a sanitizer.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/backends.hpp"
#include "ropekit/ropekit.hpp"

namespace ropekit::test {
namespace {

// Moves each tensor, which must be dense and fit a page, up against an unreadable page.
class CpuBetweenUnreadablePages : public Backend {
 public:
  CpuBetweenUnreadablePages() {
    for (size_t i = 0; i < kMostTensors; ++i) {
      mprotect(page(i), page_bytes_, PROT_READ | PROT_WRITE);
    }
  }
  ~CpuBetweenUnreadablePages() override { munmap(mapping_, mapped_bytes_); }
  [[nodiscard]] ropekit_device device() const override { return cpu_device; }

  // An even seed puts the tensors at the ends of their pages, and an odd one at the starts.
  Outcome run(Arguments arguments, Memory& memory, uint64_t seed) override {
    arguments.bind(memory.at(0), nullptr);
    std::vector<std::pair<ropekit_tensor*, void*>> homes;
    for (const auto& [name, tensor] : arguments.tensors()) {
      std::byte* place = page(homes.size()) + (seed % 2 == 0 ? page_bytes_ - bytes(*tensor) : 0);
      homes.emplace_back(tensor, tensor->data);
      tensor->data = std::memcpy(place, tensor->data, bytes(*tensor));
    }
    const ropekit_status status = arguments.invoke();
    for (const auto& [tensor, home] : homes) std::memcpy(home, tensor->data, bytes(*tensor));
    return {status, ropekit_last_error()};
  }

 private:
  static constexpr size_t kMostTensors = 16;

  static size_t bytes(const ropekit_tensor& tensor) {
    return element_count(tensor) * bytes_of(tensor.dtype);
  }
  std::byte* page(size_t index) {
    return static_cast<std::byte*>(mapping_) + (2 * index + 1) * page_bytes_;
  }

  size_t page_bytes_ = 2 * sysconf(_SC_PAGESIZE);  // two count as one, so that four heads fit
  size_t mapped_bytes_ = (2 * kMostTensors + 1) * page_bytes_;
  void* mapping_ = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

enum class Variant { in_place, per_channel, angles, fused };

Case dense_case(int32_t dtype, int32_t pairing, int64_t width, Variant variant) {
  Case test{.window = {.pairing = pairing, .blocks = 1, .rotary_dim = width}};
  Random random(width);
  const auto add = [&](const Shape& shape) {
    const ropekit_tensor tensor = test.add_dense(dtype, shape, cpu_device);
    test.memory.fill(tensor, [&] { return random.real(-1, 1); });
    return tensor;
  };
  Arguments& arguments = test.arguments;
  arguments.tables.window = test.window;
  const Shape table{2, variant == Variant::per_channel ? width : width / 2};
  if (variant == Variant::angles) {
    arguments.tables.angles = add(table);
  } else {
    arguments.tables.cos = add(table);
    arguments.tables.sin = add(table);
  }
  arguments.call.q = add({2, 4, width});
  arguments.call.k = add({2, 1, width});
  if (variant != Variant::in_place || pairing == ROPEKIT_INTERLEAVED_TO_HALF) {
    arguments.call.q_out = add({2, 4, width});
    arguments.call.k_out = add({2, 1, width});
  }
  if (variant == Variant::fused) {
    arguments.norm.q_weight = add({4 * width});
    arguments.norm.k_weight = add({width});
    arguments.norm.eps = 1e-6;
    ropekit_store& store = arguments.store;
    store.k_cache = test.add_dense(ROPEKIT_FLOAT8_E4M3, {1, 2, 1, width}, cpu_device);
    store.v = add({2, 1, width});
    store.v_cache = add({1, 2, 1, width});
    store.slots = test.add_dense(ROPEKIT_INT32, {2}, cpu_device);
    test.memory.set(store.slots, {0}, 1);
    test.memory.set(store.slots, {1}, 0);
    store.k_scale = store.v_scale = 1;
  }
  return test;
}

TEST(UnreadablePages, EveryEvenWidthStaysInsideItsTensors) {
  CpuBetweenUnreadablePages backend;
  for (int64_t width = 2; width <= 66; width += 2) {
    for (const int32_t dtype :
         {ROPEKIT_FLOAT32, ROPEKIT_FLOAT16, ROPEKIT_BFLOAT16, ROPEKIT_FLOAT64}) {
      for (const int32_t pairing :
           {ROPEKIT_HALF, ROPEKIT_INTERLEAVED, ROPEKIT_INTERLEAVED_TO_HALF}) {
        for (const Variant variant :
             {Variant::in_place, Variant::per_channel, Variant::angles, Variant::fused}) {
          const Case test = dense_case(dtype, pairing, width, variant);
          ASSERT_EQ(complaint_about(test, backend, 0), "") << test;
          ASSERT_EQ(complaint_about(test, backend, 1), "") << test;
        }
      }
    }
  }
}

}  // namespace
}  // namespace ropekit::test
