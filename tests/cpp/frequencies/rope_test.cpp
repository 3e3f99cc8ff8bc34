// Making and describing a rope, from C and C++. The Python tests hold the formulas and the reader
// against transformers.
#include "ropekit/rope.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <fstream>
#include <optional>
#include <string>

#include "frequencies/rope.hpp"

namespace ropekit {
namespace {

template <class Make>
void expect_refused(const Make& make, const std::string& cause,
                    ropekit_status status = ROPEKIT_INVALID_VALUE) {
  try {
    (void)make();
    ADD_FAILURE() << "accepted, though: " << cause;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status);
    EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
  }
}

void expect_refused_settings(const ropekit_rope_settings& settings, const std::string& cause) {
  expect_refused([&] { return Rope(settings); }, cause);
}

TEST(Rope, FillsInWhatIsNotGiven) {
  const Rope rope({.head_dim = 4});
  EXPECT_EQ(rope.rotary_dim(), 4);
  EXPECT_EQ(rope.blocks(), 1);
  EXPECT_EQ(rope.pairing(), ROPEKIT_HALF);
  EXPECT_EQ(rope.frequencies(), (std::vector{1.0, 0.01}));
  EXPECT_TRUE(rope.axes().empty());
  EXPECT_FALSE(rope.needs_seq_len());
}

TEST(Rope, ADescribedWindowMakesTheSameRope) {
  for (const int64_t rotary_dim : {int64_t{ROPEKIT_NO_ROTATION}, int64_t{2}, int64_t{0}}) {
    const Rope rope({.head_dim = 4, .window = {.rotary_dim = rotary_dim}});
    ropekit_rope_description description{.struct_size = sizeof description};
    ASSERT_EQ(ropekit_rope_describe(rope.handle(), &description), ROPEKIT_OK);
    EXPECT_EQ(rope.rotary_dim(), rotary_dim == 0 ? 4 : rotary_dim);
    EXPECT_EQ(Rope({.head_dim = 4, .window = description.window}).frequencies(),
              rope.frequencies());
  }
}

TEST(Rope, ACopyOutlivesTheOriginal) {
  std::optional<Rope> original = Rope::axial({2, 4}, 100);
  const Rope copy = *original;
  EXPECT_EQ(copy.handle(), original->handle());
  original.reset();
  EXPECT_EQ(std::vector(copy.axes().begin(), copy.axes().end()), (std::vector{0, 1, 1}));
  EXPECT_EQ(copy.frequencies(), (std::vector{1.0, 1.0, 0.1}));
}

TEST(Rope, LongRopeKeepsItsFactorsAndComputesNothingInACall) {
  std::array factors{1.0, 2.0, 4.0, 8.0};
  const ropekit_scaling scaling{.rope_type = ROPEKIT_SCALING_LONGROPE,
                                .original_max_position_embeddings = 16,
                                .max_position_embeddings = 256,
                                .short_factor = factors.data(),
                                .long_factor = factors.data() + 2,
                                .factor_count = 2};
  const Rope rope({.head_dim = 4, .scaling = &scaling});
  factors.fill(0);
  EXPECT_EQ(rope.frequencies(16), (std::vector{1.0, 0.01 / 2}));
  EXPECT_EQ(rope.frequencies(17), (std::vector{1.0 / 4, 0.01 / 8}));
  EXPECT_DOUBLE_EQ(rope.attention_factor(), std::sqrt(2.0));
  EXPECT_TRUE(rope.needs_seq_len());

  std::optional<core::Frequencies> scratch;
  EXPECT_EQ(rope.handle()->frequencies_for_call(17, scratch).inv_freq[0], 0.25);
  EXPECT_FALSE(scratch.has_value());
}

TEST(Rope, DynamicNtkGrowsThetaPastTheTrainedLength) {
  const ropekit_scaling scaling{
      .rope_type = ROPEKIT_SCALING_DYNAMIC, .factor = 2, .max_position_embeddings = 8};
  const Rope rope({.head_dim = 4, .scaling = &scaling});
  EXPECT_EQ(rope.frequencies(8)[1], 0.01);
  EXPECT_DOUBLE_EQ(rope.frequencies(16)[1], 0.01 / 3);
  expect_refused([&] { return rope.frequencies(-1); }, "seq_len must be positive, but got -1");
}

TEST(Rope, ListedFrequenciesTakeAnAmplitude) {
  const std::array frequencies{1.0, 0.5};
  ropekit_rope_settings settings{
      .head_dim = 4, .inv_freq = frequencies.data(), .inv_freq_count = 2};
  EXPECT_EQ(Rope(settings).attention_factor(), 1);
  settings.attention_factor = 1.25;
  EXPECT_EQ(Rope(settings).attention_factor(), 1.25);
  settings.attention_factor = -1;
  expect_refused_settings(settings, "attention_factor must be positive and finite, but got -1");
  expect_refused_settings({.head_dim = 4, .attention_factor = 2}, "needs inv_freq");
}

TEST(Rope, RefusesWhatOnlyCCanExpress) {
  const std::array axes{0, -1};
  expect_refused_settings({}, "head_dim must be in [1, 65536], but got 0");
  expect_refused_settings({.head_dim = 4, .theta = NAN}, "theta must be positive and finite");
  expect_refused_settings({.head_dim = 4, .inv_freq_count = 2}, "inv_freq and its count");
  expect_refused_settings({.head_dim = 4, .axes = axes.data(), .axes_count = 2}, "holds -1");
  expect_refused_settings({.head_dim = 4, .axes = axes.data(), .axes_count = SIZE_MAX}, "at most");
  ropekit_scaling scaling{.rope_type = 7};
  expect_refused_settings({.head_dim = 4, .scaling = &scaling}, "rope_type must be");
  scaling = {.rope_type = ROPEKIT_SCALING_LINEAR, .factor = 2, .beta_fast = 32};
  expect_refused_settings({.head_dim = 4, .scaling = &scaling}, "beta_fast has no meaning");
}

TEST(Rope, ARefusedCallWritesNothing) {
  const ropekit_rope_settings untagged{.head_dim = 4};
  ropekit_rope* made = nullptr;
  EXPECT_EQ(ropekit_rope_create(&untagged, &made), ROPEKIT_INVALID_VALUE);
  EXPECT_EQ(ropekit_rope_create(nullptr, &made), ROPEKIT_INVALID_VALUE);
  EXPECT_EQ(ropekit_rope_from_config(nullptr, &made), ROPEKIT_INVALID_VALUE);
  EXPECT_EQ(made, nullptr);
  ropekit_rope_destroy(made);

  double too_short = 7;
  const Rope rope({.head_dim = 4});
  EXPECT_EQ(ropekit_rope_frequencies(rope.handle(), 0, &too_short, 1), ROPEKIT_INVALID_VALUE);
  EXPECT_EQ(too_short, 7);
}

#if ROPEKIT_HAS_CONFIG_READER

constexpr std::string_view kGemma = R"({"model_type": "gemma3_text", "head_dim": 4})";

TEST(Config, TakesALayerTypeAndOverrides) {
  const Rope rope = Rope::from_config_text(
      kGemma, {.layer_type = "full_attention", .overrides = R"({"pairing": "interleaved"})"});
  EXPECT_EQ(rope.frequencies(), (std::vector{1.0, 0.001}));
  EXPECT_EQ(rope.pairing(), ROPEKIT_INTERLEAVED);
  expect_refused([] { return Rope::from_config_text(kGemma); }, "layer_type is required");
  expect_refused([] { return Rope::from_config_text(kGemma, {.overrides = "{"}); },
                 "overrides is not valid JSON");
}

TEST(Config, ReadsOnlyTheBytesGiven) {
  const std::string padded = std::string(kGemma) + "junk";
  const auto text = std::string_view(padded).substr(0, kGemma.size());
  EXPECT_EQ(Rope::from_config_text(text, {.layer_type = "full_attention"}).head_dim(), 4);
}

TEST(Config, ReadsAFileOrItsFolder) {
  std::string folder = testing::TempDir() + "ropekit-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  expect_refused([&] { return Rope::from_config(folder); }, "config.json", ROPEKIT_FILE_ERROR);
  std::ofstream(folder + "/config.json") << R"({"model_type": "qwen3"})";
  EXPECT_EQ(Rope::from_config(folder).head_dim(), 128);
  EXPECT_EQ(Rope::from_config(folder + "/config.json").head_dim(), 128);
  std::filesystem::remove_all(folder);
}

#else

TEST(Config, SaysThatTheReaderIsNotBuilt) {
  expect_refused([] { return Rope::from_config_text("{}"); }, "no config reader");
}

#endif

}  // namespace
}  // namespace ropekit
