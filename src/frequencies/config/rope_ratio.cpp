#include "frequencies/config/rope_ratio.hpp"

#include "core/error.hpp"
#include "frequencies/config/key_name.hpp"

namespace ropekit::frequencies {
namespace {

// ChatGLM2's ratio is 16. ChatGLM3 has 50 or more, and GLM-4 has a larger vocabulary.
constexpr double kMinLaterRatio = 50;
constexpr double kChatGlm2Vocabulary = 65024;

Field ratio_of(const Model& model) {
  return model.default_of("rope_ratio") ? model.given("rope_ratio") : Field();
}

bool may_divide_positions(const Model& model, const Field& ratio) {
  if (!ratio || ratio.positive() == 1) return false;
  const Field vocabulary = model.file["padded_vocab_size"];
  if (vocabulary && vocabulary.number() > kChatGlm2Vocabulary) return false;
  const Field name = model.file["_name_or_path"];
  return ratio.number() < kMinLaterRatio ||
         (name.is_text() && lower_case(name.text()).find("chatglm2") != std::string::npos);
}

[[noreturn]] void refuse(const Field& ratio) {
  core::fail(ROPEKIT_INVALID_VALUE, "rope_ratio is ", ratio.shown(),
             ", by which ChatGLM2 divides positions and later models multiply theta: give theta, ",
             kDefaultTheta, " for ChatGLM2 or else ", kDefaultTheta * ratio.number());
}

}  // namespace

Field theta_multiplier(const Model& model) {
  Field ratio = ratio_of(model);
  if (may_divide_positions(model, ratio)) refuse(ratio);
  return ratio;
}

void settle_rope_ratio(const Model& model, Settings& settings) {
  const Field ratio = ratio_of(model);
  if (!may_divide_positions(model, ratio) || settings.theta == kDefaultTheta * ratio.number()) {
    return;
  }
  if (settings.theta != kDefaultTheta) refuse(ratio);
  settings.scaling = {.values = {.rope_type = ROPEKIT_SCALING_LINEAR, .factor = ratio.number()}};
}

}  // namespace ropekit::frequencies
