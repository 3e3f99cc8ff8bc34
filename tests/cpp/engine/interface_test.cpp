// What the C ABI and the C++ header promise, apart from the arithmetic.
#include <gtest/gtest.h>

#include <array>
#include <thread>

#include "ropekit/ropekit.hpp"

namespace ropekit::test {
namespace {

using Head = std::array<float, 4>;

constexpr Head kInput{1, 2, 3, 4};
constexpr Head kAtPositionOne{-1.984111F, 1.959901F, 2.462378F, 4.019800F};

void expect_near(const Head& found, const Head& wanted) {
  for (size_t i = 0; i < found.size(); ++i) EXPECT_NEAR(found[i], wanted[i], 2e-6) << i;
}

testing::AssertionResult refused(ropekit_status status, const char* words) {
  const std::string message = ropekit_last_error();
  if (status == ROPEKIT_INVALID_VALUE && message.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << message;
}

class Interface : public testing::Test {
 public:
  Rope rope{{.head_dim = 4}};
  Head data = kInput;
  Tensor q{data.data(), DType::float32, {1, 1, 4}};
  ropekit_call call{.struct_size = sizeof call, .q = q, .offset = 1};
};

TEST_F(Interface, AStructSizeThatIsUnsetOrTooSmallIsRefused) {
  for (const size_t size :
       {size_t{0}, offsetof(ropekit_call, parallel_for), sizeof call - 4, SIZE_MAX}) {
    call.struct_size = size;
    EXPECT_TRUE(refused(ropekit_rope_apply(rope.handle(), &call), "call.struct_size"));
  }
  call.struct_size = sizeof call;
  const ropekit_tables tables{};
  const ropekit_shift shift{};
  const ropekit_gradients gradients{};
  const ropekit_norm norm{};
  const ropekit_store store{};
  ropekit_info facts{};
  EXPECT_TRUE(refused(ropekit_apply(&tables, &call), "tables.struct_size"));
  EXPECT_TRUE(refused(ropekit_rope_shift(rope.handle(), &shift), "shift.struct_size"));
  EXPECT_TRUE(refused(ropekit_norm_backward(rope.handle(), nullptr, &call, &gradients),
                      "gradients.struct_size"));
  EXPECT_TRUE(refused(ropekit_get_info(&facts), "info.struct_size"));
  call.store = &store;
  EXPECT_TRUE(refused(ropekit_rope_apply(rope.handle(), &call), "store.struct_size"));
  call.norm = &norm;
  EXPECT_TRUE(refused(ropekit_rope_apply(rope.handle(), &call), "norm.struct_size"));
  EXPECT_EQ(data, kInput);
}

TEST_F(Interface, ALaterVersionsStructWorksUnlessItSetsANewField) {
  struct {
    ropekit_call known;
    int64_t new_field;
  } later{call, 1};
  later.known.struct_size = sizeof later;
  EXPECT_TRUE(refused(ropekit_rope_apply(rope.handle(), &later.known), "does not know"));
  later.new_field = 0;
  EXPECT_EQ(ropekit_rope_apply(rope.handle(), &later.known), ROPEKIT_OK);
  expect_near(data, kAtPositionOne);
}

// 0.1.0's ropekit_norm ended before `over`, so whatever lies there is not the caller's.
TEST_F(Interface, AnEarlierVersionsStructWorksAndNothingPastItIsRead) {
  data.fill(2);
  const ropekit_norm norm{.struct_size = offsetof(ropekit_norm, over),
                          .q_weight = Tensor(kInput.data(), DType::float32, {4}),
                          .over = 99};
  call.norm = &norm;
  EXPECT_EQ(ropekit_rope_apply(rope.handle(), &call), ROPEKIT_OK);
  expect_near(data, kAtPositionOne);
}

TEST_F(Interface, NullArgumentsAreRefusedByName) {
  const ropekit_gradients gradients{.struct_size = sizeof gradients};
  EXPECT_TRUE(refused(ropekit_apply(nullptr, &call), "tables must not be null"));
  EXPECT_TRUE(refused(ropekit_rope_apply(nullptr, &call), "rope must not be null"));
  EXPECT_TRUE(refused(ropekit_rope_apply(rope.handle(), nullptr), "call must not be null"));
  EXPECT_TRUE(refused(ropekit_rope_shift(rope.handle(), nullptr), "shift must not be null"));
  EXPECT_TRUE(refused(ropekit_rope_tables(rope.handle(), &q, 0, nullptr, &q, nullptr), "cos must"));
  EXPECT_TRUE(refused(ropekit_norm_backward(nullptr, nullptr, &call, &gradients), "neither"));
  EXPECT_TRUE(refused(ropekit_norm_backward(rope.handle(), nullptr, &call, &gradients), "norm"));
  EXPECT_TRUE(refused(ropekit_norm_backward_workspace(&call, nullptr), "bytes must not be null"));
  EXPECT_TRUE(refused(ropekit_get_info(nullptr), "info must not be null"));
}

TEST_F(Interface, ValidateOnlyChecksACallAndTouchesNothing) {
  call.flags = ROPEKIT_VALIDATE_ONLY;
  EXPECT_EQ(ropekit_rope_apply(rope.handle(), &call), ROPEKIT_OK);
  call.layout = ROPEKIT_BSHD;
  EXPECT_TRUE(refused(ropekit_rope_apply(rope.handle(), &call), "layout"));
  EXPECT_EQ(data, kInput);
}

TEST_F(Interface, EachThreadKeepsItsOwnMessage) {
  const ropekit_status status = ropekit_rope_apply(nullptr, &call);
  std::thread([] {
    EXPECT_STREQ(ropekit_last_error(), "");
    EXPECT_TRUE(refused(ropekit_set_num_threads(-3), "-3"));
  }).join();
  EXPECT_EQ(ropekit_rope_apply(rope.handle(), &call), ROPEKIT_OK);
  EXPECT_TRUE(refused(status, "rope must not be null"));
}

TEST_F(Interface, CppThrowsTheStatusAndTheMessage) {
  const Tensor angles(kInput.data(), DType::float32, {1, 4});
  try {
    ropekit::apply({.angles = angles}, {.q = q, .offset = 7});
    FAIL() << "position 7 is past the table";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), ROPEKIT_OUT_OF_RANGE);
    EXPECT_NE(std::string(error.what()).find("position 7"), std::string::npos) << error.what();
  }
  const Tensor too_few_strides = Tensor::strided(data.data(), DType::float32, {1, 1, 4}, {4, 1});
  EXPECT_THROW(ropekit::apply(rope, {.q = too_few_strides}), Error);
  EXPECT_EQ(data, kInput);
}

TEST_F(Interface, CppRotatesByTheTablesThatARopeWrites) {
  const int32_t position = 1;
  std::array<float, 2> cos{};
  std::array<float, 2> sin{};
  const Tensor cos_view(cos.data(), DType::float32, {1, 2});
  const Tensor sin_view(sin.data(), DType::float32, {1, 2});
  ropekit::tables(rope, Tensor(&position, DType::int32, {1}), cos_view, sin_view);
  ropekit::apply({.cos = cos_view, .sin = sin_view, .window = {.rotary_dim = 4}}, {.q = q});
  expect_near(data, kAtPositionOne);
}

TEST_F(Interface, CppStoresAKeyAndShiftsIt) {
  Head key = kInput;
  Head cache{};
  const int64_t slot = 0;
  const ropekit_store store{.k_cache = Tensor(cache.data(), DType::float32, {1, 1, 1, 4}),
                            .slots = Tensor(&slot, DType::int64, {1}),
                            .k_scale = 1};
  const Tensor k(key.data(), DType::float32, {1, 1, 4});
  ropekit::apply(rope, {.q = q, .k = k, .offset = 9, .store = &store});
  ropekit::shift(rope, {.k_cache = store.k_cache, .slots = store.slots, .delta = -8});
  expect_near(cache, kAtPositionOne);
}

// The mean square of (2, 2, 2, 2) is 4, so the norm halves it.
TEST_F(Interface, CppRunsANormAndItsBackwardPass) {
  data.fill(2);
  const ropekit_norm norm{.q_weight = Tensor(kInput.data(), DType::float32, {4})};
  Head result{};
  const Tensor out(result.data(), DType::float32, {1, 1, 4});
  const ropekit_call normed{.q = q, .q_out = out, .offset = 1, .norm = &norm};
  ropekit::apply(rope, normed);
  expect_near(result, kAtPositionOne);

  // With the result as its own gradient, the rotation's adjoint gives back the weights.
  Head grad{};
  Head weight_grad{};
  std::vector<std::byte> workspace(norm_backward_workspace(normed));
  ropekit::norm_backward(rope, normed,
                         {.q_out_grad = out,
                          .q_grad = Tensor(grad.data(), DType::float32, {1, 1, 4}),
                          .q_weight_grad = Tensor(weight_grad.data(), DType::float32, {4}),
                          .workspace = workspace.data(),
                          .workspace_bytes = workspace.size()});
  expect_near(weight_grad, kInput);
  expect_near(grad, {-3.25F, -1.75F, 0.75F, 4.25F});
}

TEST_F(Interface, TheBackwardWorkspaceDoesNotGrowWithTheTokens) {
  for (const Device device : {cpu_device, cuda_device()}) {
    const auto bytes_for = [&](int64_t tokens) {
      return norm_backward_workspace(
          {.q = Tensor(data.data(), DType::float32, {tokens, 32, 128}, device)});
    };
    EXPECT_EQ(bytes_for(1 << 14), bytes_for(1 << 30));
  }
}

TEST_F(Interface, InfoNamesAnInstructionSetThatWasCompiled) {
  const ropekit_info facts = info();
  EXPECT_STREQ(facts.version, ROPEKIT_VERSION);
  EXPECT_NE(std::string(facts.cpu_isas).find(facts.cpu_isa), std::string::npos);
  EXPECT_EQ(*facts.cuda_architectures != '\0', ROPEKIT_HAS_CUDA != 0);
}

}  // namespace
}  // namespace ropekit::test
