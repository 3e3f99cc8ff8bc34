#include "frequencies/config/unread_keys.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "frequencies/config/key_name.hpp"
#include "frequencies/config/keywords.hpp"
#include "frequencies/config/layers.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

bool is_flag(const Field& value, bool state) {
  return value.is_boolean() && value.boolean() == state;
}

bool is_plain_type(const Field& value) {
  return value.is_text() && (value.text() == "default" || lower_case(value.text()) == "none");
}

// Switched off, empty, or a factor of 1.
bool is_neutral(const std::string& key, const Field& value) {
  if (value.is_number()) {
    return holds_neutral_value(key, value) ||
           (value.number() == 1 && KeyName(key).has_word({"factor", "ratio", "scale"}));
  }
  return !value || is_flag(value, false) || is_plain_type(value) ||
         (value.is_list() && !value.has_items()) || (value.is_object() && !value.has_members());
}

class KeyChecker {
 public:
  KeyChecker(const Model& model, const Field& overrides) : model_(model), overrides_(overrides) {
    const Field dict = rope_dict(model);
    dicts_ = {model.given("rope_scaling")};
    if (!is_by_layer_type(dict)) dicts_.push_back(dict);
    for (const std::string& key : dict.keys()) {
      if (dict[key].is_object()) dicts_.push_back(dict[key]);
    }
  }

  std::vector<std::string> run() {
    check_own(model_.file);
    const Field layers = model_.given("per_layer_config");
    for (const std::string& index : layers.keys()) check_own(layers[index]);
    for (const std::string& key : model_.file.keys()) {
      // Any other dict configures another part of the model, or holds labels.
      if (model_.file[key].is_object() &&
          KeyName(key).has_word({"attn", "attention", "pos", "position", "positional"})) {
        check_misplaced_keys(model_.file[key]);
      }
    }
    for (const Field& holder : model_.holders) check_misplaced_keys(holder);
    check_beside_layer_types(rope_dict(model_));
    return std::move(ignored_);
  }

 private:
  [[nodiscard]] bool is_overridden(std::string_view setting) const {
    return overrides_[setting].is_present() ||
           (overrides_["inv_freq"] && (setting == "theta" || setting == "scaling"));
  }

  // Whether the language model's own settings have this value anyway.
  [[nodiscard]] bool agrees(const std::string& key, const Field& value) const {
    const bool is_type = key == "type" || key == "rope_type";
    if (is_type && (is_plain_type(value) || value.shown() == "\"mrope\"")) return true;
    bool found = false;
    for (const Field& dict : dicts_) {
      const Field own = is_type ? dict["rope_type"] | dict["type"] : dict[key];
      if (own.equals(value)) return true;
      found = found || own;
    }
    return !found && (model_.given(key) | model_.default_of(key)).equals(value);
  }

  void check_switch(const std::string& key, const Field& value) const {
    const KeyName name(key);
    const bool off = name.speaks_of_rope()
                         ? name.is_switch() && is_flag(value, false)
                         : (key == "alibi" || key == "use_alibi") && is_flag(value, true);
    require(!off, "the model has no RoPE: ", value.path(), " is ", value.shown());
  }

  [[nodiscard]] bool is_harmless(const std::string& key, const Field& value) const {
    const KeyName name(key);
    if (is_neutral(key, value) || name.leaves_the_rope_alone()) return true;
    if (key == "use_scaled_rope") {  // Meta's name for this scaling
      return std::any_of(dicts_.begin(), dicts_.end(), [](const Field& dict) {
        return dict["rope_type"].shown() == "\"llama3\"";
      });
    }
    if (is_flag(value, true)) {
      return name.is_switch() || (name.setting() == "axes" && model_.fact("axes"));
    }
    if (!model_.is_known()) {
      return key == "axes_lens";  // how long a diffusion model's tables are
    }
    // The code of a known type reads none of these keys. Only one that names a setting suggests
    // that the model was trained with other code.
    const bool names_nothing = name.setting().empty() && !name.names_layers();
    return (names_nothing && (value.is_number() || value.is_text())) || key == "qk_rope_head_dim" ||
           key == "qk_nope_head_dim" || model_.fact("implied")[key].equals(value);
  }

  void check_unknown(const std::string& key, const Field& value) {
    ignored_.push_back(value.path());
    if (is_harmless(key, value)) return;
    const KeyName name(key);
    std::string_view setting = name.names_layers() ? "" : name.setting();
    // A second theta means a second RoPE, and no override describes two.
    if (setting == "theta") {
      if (overrides_["theta"] ? overrides_["theta"].equals(value) : agrees("rope_theta", value)) {
        return;
      }
      setting = "";
    }
    // An unknown type always has this override, so it shows no choice about the key.
    if (setting == "pairing" && !model_.is_known()) setting = "";
    if (!setting.empty() && is_overridden(setting)) return;
    core::fail(ROPEKIT_INVALID_VALUE, "ropekit does not know what ", model_.label(), " means by ",
               value.path(), ", which is ", value.shown(), ": ",
               setting.empty() ? "remove the key and give overrides instead"
                               : "give " + std::string(setting) + " to settle it");
  }

  void check_own(const Field& config) {
    for (const std::string& key : config.keys()) {
      const Field value = config[key];
      if (!value) continue;
      check_switch(key, value);
      if (KeyName(key).speaks_of_rope() && !model_.reads(key)) check_unknown(key, value);
    }
  }

  void check_misplaced(const std::string& key, const Field& value, std::string_view otherwise) {
    if (is_neutral(key, value) || agrees(key, value)) return;
    const std::string_view named = KeyName(key).setting();
    const std::string_view setting = named.empty() ? otherwise : named;
    const std::string& own = model_.file.path();
    require(is_overridden(setting), value.path(), " is ", value.shown(),
            ", but the language model reads ",
            own.empty() || value.path().starts_with(own) ? "no such key there" : "only " + own,
            ": move it, or give ", setting);
  }

  // Such as a scaling that was added beside text_config, instead of inside it.
  void check_misplaced_keys(const Field& config) {
    for (const std::string& key : config.keys()) {
      const Field value = config[key];
      if (!value || model_.file[key].equals(value)) continue;
      check_switch(key, value);
      if (!KeyName(key).speaks_of_rope()) continue;
      if (!model_.reads(key)) {
        check_unknown(key, value);
      } else if (value.is_object()) {
        for (const std::string& inner : value.keys()) {
          check_misplaced(inner, value[inner], "scaling");
        }
      } else {
        check_misplaced(key, value, "theta");
      }
    }
  }

  // transformers leaves copies of some values there when it saves a config.
  void check_beside_layer_types(const Field& dict) {
    if (!is_by_layer_type(dict)) return;
    for (const std::string& key : dict.keys()) {
      if (!dict[key].is_object() && key != "rope_theta" && key != "partial_rotary_factor") {
        check_misplaced(key, dict[key], "scaling");
      }
    }
  }

  const Model& model_;
  const Field& overrides_;
  std::vector<Field> dicts_;  // of RoPE parameters, for any layer type
  std::vector<std::string> ignored_;
};

}  // namespace

std::vector<std::string> check_unread_keys(const Model& model, const Field& overrides) {
  return KeyChecker(model, overrides).run();
}

}  // namespace ropekit::frequencies
