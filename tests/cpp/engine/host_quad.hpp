// Runs the four lanes of a quad on the host. Each is a fiber, which passes on to the next at every
// shuffle.
#pragma once

#include <ucontext.h>

#include <array>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <vector>

namespace ropekit::test {

class HostQuad {
 public:
  // A Quad, as ropekit/epilogue/head.hpp describes it.
  struct Lane {
    uint32_t lane;
    HostQuad& quad;

    template <class Value>
    [[nodiscard]] Value read(Value value, uint32_t from) const {
      uint64_t bits = 0;
      std::memcpy(&bits, &value, sizeof value);
      bits = quad.shuffle(lane, bits, from);
      std::memcpy(&value, &bits, sizeof value);
      return value;
    }
  };

  void run(const std::function<void(const Lane&)>& body) {
    body_ = &body;
    shuffles_ = {};
    running = this;
    for (uint32_t lane = 0; lane < kLanes; ++lane) prepare(lane);
    swapcontext(&caller_, fibers_.data());
    running = nullptr;
    for (const uint32_t count : shuffles_) {
      if (count != shuffles_[0]) throw std::logic_error("all lanes must take every shuffle");
    }
  }

 private:
  static constexpr uint32_t kLanes = 4;
  static constexpr size_t kStackBytes = size_t{128} << 10;
  static inline HostQuad* running = nullptr;

  static void start(uint32_t lane) { (*running->body_)({lane, *running}); }

  void prepare(uint32_t lane) {
    ucontext_t& fiber = fibers_[lane];
    getcontext(&fiber);
    fiber.uc_stack = {.ss_sp = &stacks_[lane * kStackBytes], .ss_size = kStackBytes};
    fiber.uc_link = lane + 1 < kLanes ? &fibers_[lane + 1] : &caller_;
    makecontext(&fiber, reinterpret_cast<void (*)()>(start), 1, lane);
  }

  // A lane can be one shuffle ahead of another, so two sets of offers take turns.
  uint64_t shuffle(uint32_t lane, uint64_t offer, uint32_t from) {
    std::array<uint64_t, kLanes>& offers = offers_[shuffles_[lane]++ % 2];
    offers[lane] = offer;
    swapcontext(&fibers_[lane], &fibers_[(lane + 1) % kLanes]);
    return offers.at(from);
  }

  const std::function<void(const Lane&)>* body_ = nullptr;
  std::vector<std::byte> stacks_ = std::vector<std::byte>(kLanes * kStackBytes);
  std::array<ucontext_t, kLanes> fibers_{};
  ucontext_t caller_{};
  std::array<uint32_t, kLanes> shuffles_{};
  std::array<std::array<uint64_t, kLanes>, 2> offers_{};
};

}  // namespace ropekit::test
