#include "frequencies/config/key_name.hpp"

#include <algorithm>

namespace ropekit::frequencies {
namespace {

bool is_one_of(std::string_view word, KeyName::Words words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return result;
}

KeyName::KeyName(std::string_view key) : name_(lower_case(key)), words_(1) {
  for (const char c : name_) {
    if (std::string_view("_-. ").find(c) == std::string_view::npos) {
      words_.back() += c;
    } else if (!words_.back().empty()) {
      words_.emplace_back();
    }
  }
}

bool KeyName::has_word(Words words) const {
  return std::any_of(words_.begin(), words_.end(),
                     [&](const std::string& word) { return is_one_of(word, words); });
}

bool KeyName::contains(Words parts) const {
  return std::any_of(parts.begin(), parts.end(),
                     [&](std::string_view part) { return name_.find(part) != std::string::npos; });
}

bool KeyName::speaks_of_rope() const {
  return (contains({"rope"}) && !contains({"proper", "europe", "drope"})) ||
         contains({"rotary", "yarn", "ntk", "xdrope", "inv_freq", "freq_base", "freq_scale",
                   "freq_factor", "compress_pos_emb", "position_interpolation",
                   "seq_len_interpolation", "extrapolation_factor"}) ||
         has_word({"axes", "axial", "theta", "nope", "xpos", "mscale"}) ||
         is_one_of(name_, {"scaling_factor", "attention_factor", "attn_factor", "beta_fast",
                           "beta_slow", "short_factor", "long_factor"});
}

bool KeyName::is_switch() const {
  return std::all_of(words_.begin(), words_.end(), [](const std::string& word) {
    return is_one_of(word, {"rope", "rotary", "use", "apply", "enable", "enabled", "with", "pos",
                            "position", "positional", "emb", "embed", "embedding", "embeddings"});
  });
}

bool KeyName::leaves_the_rope_alone() const {
  return has_word({"vision", "visual", "vit", "audio", "indexer", "fuse", "fused", "fusion",
                   "flash", "precision", "fp32"}) ||
         words_.front() == "index";
}

bool KeyName::names_layers() const {
  return has_word({"layer", "layers", "swa", "sliding", "local", "global", "full", "nope", "no",
                   "types", "interval", "pattern"});
}

std::string_view KeyName::setting() const {
  if (contains({"mrope", "xdrope", "2d", "3d"}) ||
      has_word({"axes", "axis", "axial", "section", "sections", "spatial", "temporal"})) {
    return "axes";
  }
  if (contains({"scal", "yarn", "ntk", "polation", "compress_pos", "longrope", "linear"}) ||
      has_word({"factor", "ratio", "alpha", "beta", "dynamic", "type", "original", "xpos"})) {
    return "scaling";
  }
  if (contains({"inv_freq"})) return "inv_freq";
  if (contains({"theta", "base", "freq", "wavelength"})) return "theta";
  if (contains({"interleav", "neox", "gptj", "style", "half", "pair", "mode", "impl"})) {
    return "pairing";
  }
  if (contains({"dim", "partial", "pct", "percent", "fraction", "proportion", "size", "channel"})) {
    return "rotary_dim";
  }
  return "";
}

}  // namespace ropekit::frequencies
