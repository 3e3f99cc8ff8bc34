#include "frequencies/config/layer_rope.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "frequencies/config/axis_schemes.hpp"
#include "frequencies/config/keywords.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

constexpr int64_t kMaxHiddenSize = int64_t{1} << 30;

// Keys of the RoPE dict that are no part of a scaling's formula. llama_4_scaling_beta scales the
// queries after the rotation, and YaRN's first configs carry "finetuned".
constexpr std::array<std::string_view, 8> kOtherDictKeys{
    "rope_type",         "type",        "rope_theta",           "mrope_section",
    "mrope_interleaved", "interleaved", "llama_4_scaling_beta", "finetuned"};

// The rule throughout: a value that the model reads from the file wins. A default is used only if
// nothing else in the file, read by this model or not, says otherwise.
class LayerReader {
 public:
  LayerReader(Model model, const Layer& layer, Field overrides)
      : model_(std::move(model)), layer_(layer), overrides_(std::move(overrides)) {
    model_.layer_file = layer.file;
    find_dicts();
  }

  LayerRope read() {
    read_head();
    if (!overridden("pairing")) read_pairing();
    if (!overridden("scaling") && !overrides_["inv_freq"]) read_file_scaling();
    if (!overridden("rotary_dim")) read_rotary_dim();
    if (!overridden("theta") && !overrides_["inv_freq"]) read_theta();
    apply_keywords(overrides_, settings_);
    fill_lengths();
    if (model_.fact("window_at_end") || is_latent()) move_window_to_end();
    settings_ = complete_settings(std::move(settings_));
    if (!is_latent()) drop_softmax_factor();
    if (!overridden("axes")) read_axes();
    if (model_.fact("reversed") && !overrides_["inv_freq"]) reverse();
    return {std::move(settings_), std::move(from_defaults_)};
  }

 private:
  [[nodiscard]] bool overridden(const char* key) const { return overrides_[key].is_present(); }

  [[nodiscard]] bool is_latent() const {
    return static_cast<bool>(model_.is_known() ? model_.fact("latent")
                                               : model_.given("qk_rope_head_dim"));
  }

  void find_dicts() {
    const std::string label = rope_label(model_, layer_.type);
    const Field by_type = model_.fact("by_layer_type");
    const Field all = rope_dict(model_);
    const Field old_style = model_.given("rope_scaling");
    const bool replaced = all.path() == old_style.path();
    dict_is_default_ = !replaced && !model_.given("rope_parameters");
    if (!by_type && !is_by_layer_type(all)) {
      dict_ = scaling_dict_ = all;
      return;
    }

    if (by_type[label]) model_.rows.insert(model_.rows.begin(), by_type[label]);
    const bool has_old_spelling = by_type[label]["keys"]["rope_theta"].has_items();
    if (all.has_members() && !is_by_layer_type(all)) all.refuse("hold one dict per layer type");
    dict_ = scaling_dict_ = all[label];
    require(dict_ || has_old_spelling || (!all && by_type[label]), dict_.path(), " is missing");
    if (replaced || !old_style.has_members() || overridden("scaling")) return;
    const auto scaled = model_.fact("rope_scaling_applies_to").texts(kMaxLayers);
    require(!scaled.empty(), old_style.path(), " does not say which layer types it scales: move ",
            "its keys into their dicts in rope_parameters");
    scaling_is_laid_over_ = std::find(scaled.begin(), scaled.end(), label) != scaled.end();
    if (scaling_is_laid_over_) scaling_dict_ = old_style;
  }

  // Some configs have one value per layer in place of a number.
  [[nodiscard]] Field for_this_layer(const Field& value) const {
    return value.is_list() && model_.given("layer_types") ? value.item(layer_.index) : value;
  }

  void refuse_if_differs(const Field& stray, double value, const char* setting) const {
    if (!stray) return;
    const Field own = for_this_layer(stray);
    require(own.is_number() && own.number() == value, stray.path(), " is ", stray.shown(), ", but ",
            model_.label(), " does not read it there, and would use ", value, ": give ", setting,
            " to settle it");
  }

  void check_other_spellings(const char* key, double value, const char* setting) const {
    // Where each layer type has a key of its own, the usual key belongs to another type.
    const Field row = model_.fact("by_layer_type")[rope_label(model_, layer_.type)];
    if (row["keys"][key].has_items()) return;
    for (const Field& stray : model_.in_any_spelling(key)) refuse_if_differs(stray, value, setting);
  }

  int64_t whole(const char* key, int64_t least, int64_t most, const char* setting) {
    const int64_t value = model_.given_or_default(key).integer(least, most);
    if (!model_.given(key)) {
      check_other_spellings(key, static_cast<double>(value), setting);
      from_defaults_.insert(setting);
    }
    return value;
  }

  // A number that may stand in the dict or at the top level. `if_absent` is what none means.
  Field parameter(const char* key, double if_absent, const char* setting) {
    const Field default_dict = dict_is_default_ ? dict_ : Field();
    Field value = (scaling_is_laid_over_ ? scaling_dict_[key] : Field()) |
                  (dict_is_default_ ? Field() : dict_[key]);
    if (!value.is_present() && !default_dict[key]) value = for_this_layer(model_.given(key));
    if (value) return value;

    Field fallback = default_dict[key] | model_.default_of(key);
    // transformers takes a null for "none", not for the default.
    if (value.is_null() && fallback) value.refuse("be a number");
    if (!fallback && if_absent == 0) return fallback;
    const double used = fallback ? fallback.number() : if_absent;
    check_other_spellings(key, used, setting);
    // rope_scaling replaces all of rope_parameters, which traps those who add it by hand. DBRX's
    // first configs keep theta in attn_config.
    for (const char* holder : {"rope_parameters", "attn_config"}) {
      if (model_.file[holder].is_object()) {
        refuse_if_differs(model_.file[holder][key], used, setting);
      }
    }
    if (fallback) from_defaults_.insert(setting);
    return fallback;
  }

  void read_head() {
    if (overridden("head_dim")) {
      settings_.head_dim = overrides_["head_dim"].integer(1, kMaxHeadDim);
    } else if (is_latent()) {
      settings_.head_dim = whole("qk_nope_head_dim", 0, kMaxHeadDim, "head_dim") +
                           whole("qk_rope_head_dim", 1, kMaxHeadDim, "head_dim");
    } else {
      settings_.head_dim = plain_head_dim();
    }
  }

  int64_t plain_head_dim() {
    // transformers saves Gemma 4's global_head_dim as per_layer_config, which then stands alone.
    if (model_.given("per_layer_config") && !layer_.file["head_dim"] && model_.file["head_dim"]) {
      return model_.file["head_dim"].integer(1, kMaxHeadDim);
    }
    if (model_.given_or_default("head_dim")) return whole("head_dim", 1, kMaxHeadDim, "head_dim");
    const Field multiple = model_.fact("head_dim_multiple");
    const int64_t head_dim = whole("hidden_size", 1, kMaxHiddenSize, "head_dim") *
                             (multiple ? multiple.integer(1, 2) : 1) /
                             whole("num_attention_heads", 1, kMaxHiddenSize, "head_dim");
    require(head_dim > 0 && head_dim <= kMaxHeadDim, "the head size, hidden_size / ",
            "num_attention_heads, must be in [1, ", kMaxHeadDim, "], but is ", head_dim);
    check_other_spellings("head_dim", static_cast<double>(head_dim), "head_dim");
    return head_dim;
  }

  void read_pairing() {
    const Field interleave = model_.given("rope_interleave");
    if (is_latent() && interleave.is_present()) {
      settings_.window.pairing = interleave.boolean() ? ROPEKIT_INTERLEAVED : ROPEKIT_HALF;
    } else {
      settings_.window.pairing = model_.fact("pairing").choice(kPairingNames);
      from_defaults_.insert("pairing");
    }
  }

  void read_rotary_dim() {
    int64_t& width = settings_.window.rotary_dim;
    if (is_latent()) {
      width = whole("qk_rope_head_dim", 1, kMaxHeadDim, "rotary_dim");
      return;
    }
    const Field type = overrides_["scaling"]["rope_type"] | overrides_["scaling"]["type"];
    if (settings_.scaling.is(ROPEKIT_SCALING_PROPORTIONAL) ||
        (type && type.text() == "proportional")) {
      return;
    }
    const bool has_fraction =
        dict_["partial_rotary_factor"] || model_.given("partial_rotary_factor");
    const bool counts_channels = !model_.is_known() || model_.fact("counts_rotary_channels");
    if (counts_channels && !has_fraction && model_.given_or_default("rotary_dim")) {
      width = whole("rotary_dim", 1, kMaxHeadDim, "rotary_dim");
      return;
    }
    const Field fraction = parameter("partial_rotary_factor", 1, "rotary_dim");
    width = fraction ? rotated_channels(fraction, settings_.head_dim) : settings_.head_dim;
    refuse_if_differs(model_.file["rotary_dim"], static_cast<double>(width), "rotary_dim");
  }

  void read_theta() {
    const Field thetas = model_.given("layer_rope_theta");
    if (thetas && !model_.fact("layer_rope_theta_only_switches")) {
      settings_.theta = thetas.item(layer_.index).positive();
      return;
    }
    if (overridden("scaling") && overrides_["scaling"]["rope_theta"]) return;
    const Field theta = parameter("rope_theta", 0, "theta");
    require(theta.is_present(), theta.path(), " is missing, and ", model_.label(),
            " has no known default: give theta");
    settings_.theta = theta.positive();
    if (model_.default_of("rope_ratio") && model_.given("rope_ratio")) apply_rope_ratio();
  }

  // ChatGLM2's long-context models divide positions by this key, and its successors multiply theta
  // by it. Only the name tells them apart.
  void apply_rope_ratio() {
    const Field ratio = model_.given("rope_ratio");
    const Field name = model_.file["_name_or_path"];
    require(ratio.positive() == 1 || name.shown().find("chatglm2") == std::string::npos,
            "rope_ratio is ", ratio.shown(),
            ", which ChatGLM2 uses as a linear scaling: give theta ", "and scaling");
    settings_.theta *= ratio.positive();
    from_defaults_.erase("theta");
  }

  [[nodiscard]] int32_t rope_type() const {
    const Field type = scaling_dict_["rope_type"] | scaling_dict_["type"];
    if (!type) return ROPEKIT_SCALING_DEFAULT;
    if (type.text() == "mrope") return ROPEKIT_SCALING_DEFAULT;
    if (type.text() == "su" || (type.text() == "yarn" && model_.fact("yarn_means_longrope"))) {
      return ROPEKIT_SCALING_LONGROPE;
    }
    return type.choice(kScalingNames);
  }

  // A key that is left unread may change the frequencies in the code that the model was trained
  // with. Only a known key of another scaling is harmless.
  void check_scaling_keys(const Scaling& scaling) const {
    const Field& dict = scaling_dict_;
    if (dict.holds_an_object()) dict.refuse("hold no further dicts");
    for (const std::string& key : dict.keys()) {
      require(
          !dict[key] || is_scaling_key(key) ||
              std::find(kOtherDictKeys.begin(), kOtherDictKeys.end(), key) != kOtherDictKeys.end(),
          dict[key].path(), " is ", dict[key].shown(),
          ", and ropekit does not know that key: give scaling to settle it");
    }
    const auto refuse_key = [&](const char* key) {
      require(!dict[key], dict[key].path(), " is ", dict[key].shown(), ", but rope_type is ",
              dict["rope_type"] | dict["type"] ? in_quotes(scaling.name()) : "missing",
              ": give scaling to settle it");
    };
    if (scaling.is(ROPEKIT_SCALING_DEFAULT)) {
      if (dict["factor"].shown() != "1" && dict["factor"].shown() != "1.0") refuse_key("factor");
      refuse_key("long_factor");
      return;
    }
    require(!model_.fact("no_scaling"), model_.label(), " has no scaled RoPE, but ", dict.path(),
            " is ", dict.shown(), ": give scaling to settle it");
    if (!scaling.is(ROPEKIT_SCALING_LONGROPE)) refuse_key("short_mscale");
    if (!scaling.is(ROPEKIT_SCALING_YARN) && is_latent()) refuse_key("mscale_all_dim");
  }

  void read_file_scaling() {
    Scaling& scaling = settings_.scaling;
    scaling = read_scaling(scaling_dict_, rope_type());
    check_scaling_keys(scaling);
    if (scaling.is(ROPEKIT_SCALING_DEFAULT)) return;
    if (dict_is_default_ && !scaling_is_laid_over_) from_defaults_.insert("scaling");

    ropekit_scaling& values = scaling.values;
    if (model_.given("max_position_embeddings")) values.max_position_embeddings = 0;
    read_trained_length(values.original_max_position_embeddings);
    if (scaling.is(ROPEKIT_SCALING_PROPORTIONAL)) {
      const Field fraction = parameter("partial_rotary_factor", 1, "scaling");
      if (fraction) values.partial_rotary_factor = fraction.positive();
    }
    const Field gain = model_.default_of("attention_factor");
    if (gain && scaling.is(ROPEKIT_SCALING_YARN) && values.attention_factor == 0 &&
        scaling_is_laid_over_) {
      values.attention_factor = gain.positive();
    }
  }

  // Phi-3 keeps it at the top level, where it goes before the dict's.
  void read_trained_length(int64_t& length) {
    constexpr const char* kKey = "original_max_position_embeddings";
    const Field outer = model_.given(kKey) | model_.default_of(kKey);
    if (!outer || (length != 0 && is_by_layer_type(rope_dict(model_)))) return;
    length = outer.integer(1, kMaxLength);
    if (model_.given(kKey)) return;
    refuse_if_differs(scaling_dict_[kKey], static_cast<double>(length), "scaling");
    if (!scaling_dict_[kKey]) from_defaults_.insert("scaling");
  }

  // This also serves a scaling that the caller gave.
  void fill_lengths() {
    ropekit_scaling& values = settings_.scaling.values;
    if (values.original_max_position_embeddings == 0 && overrides_["scaling"]) {
      read_trained_length(values.original_max_position_embeddings);
    }
    if (values.max_position_embeddings == 0 && reads_max_length(settings_.scaling) &&
        model_.given_or_default("max_position_embeddings")) {
      values.max_position_embeddings = whole("max_position_embeddings", 1, kMaxLength, "scaling");
    }
  }

  void move_window_to_end() {
    ropekit_window& window = settings_.window;
    if (!overridden("rotary_offset")) window.rotary_offset = -window.rotary_dim;
  }

  // Other models than DeepSeek's kind use mscale_all_dim for the amplitude alone.
  void drop_softmax_factor() {
    ropekit_scaling& values = settings_.scaling.values;
    if (values.mscale_all_dim == 0) return;
    values.attention_factor = amplitude(settings_.scaling, 0);
    values.mscale = values.mscale_all_dim = 0;
  }

  void read_axes() {
    const Field given = scaling_dict_["mrope_section"] | dict_["mrope_section"];
    if (const Field scheme = model_.fact("axes")) {
      if (!given || dict_is_default_) from_defaults_.insert("axes");
      const Field replaced = model_.given("rope_parameters")["mrope_section"];
      assign_axes(scheme.text(), given | replaced | model_.default_of("mrope_section"), settings_);
    } else if (given) {
      require(!model_.is_known() && dict_["mrope_interleaved"].shown() == "true", given.path(),
              " is ", given.shown(), ", but how ", model_.label(),
              " shares its pairs among the axes is unknown: give axes");
      assign_axes("cycles", given, settings_);
    }
  }

  void reverse() {
    spell_out_frequencies(settings_);
    for (double& frequency : settings_.inv_freq) frequency = -frequency;
  }

  Model model_;
  const Layer& layer_;
  Field overrides_;
  Field dict_;          // this layer type's RoPE parameters
  Field scaling_dict_;  // the same, unless a flat rope_scaling is laid over them
  bool dict_is_default_ = false;
  bool scaling_is_laid_over_ = false;
  Settings settings_;
  std::set<std::string> from_defaults_;
};

}  // namespace

LayerRope read_layer_rope(const Model& model, const Layer& layer, const Field& overrides) {
  return LayerReader(model, layer, overrides).read();
}

}  // namespace ropekit::frequencies
