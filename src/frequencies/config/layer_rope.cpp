#include "frequencies/config/layer_rope.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "frequencies/config/axis_schemes.hpp"
#include "frequencies/config/keywords.hpp"
#include "frequencies/config/layer_dicts.hpp"
#include "frequencies/config/rope_ratio.hpp"
#include "frequencies/config/scaling_dict.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

constexpr int64_t kMaxHiddenSize = int64_t{1} << 30;

// The rule throughout: a value that the model reads from the file wins. A default is used only if
// nothing else in the file, read by this model or not, says otherwise.
class LayerReader {
 public:
  LayerReader(Model model, const Layer& layer, Field overrides)
      : model_(std::move(model)), layer_(layer), overrides_(std::move(overrides)) {
    model_.layer_file = layer.file;
    dicts_ = find_layer_dicts(model_, label(), overrides_["scaling"]);
    if (const Field row = model_.fact("by_layer_type")[label()]) {
      model_.rows.insert(model_.rows.begin(), row);
    }
  }

  LayerRope read() {
    read_head();
    read_pairing();
    if (overridden("scaling") || !overrides_["inv_freq"]) read_scaling();
    if (!overridden("rotary_dim")) read_rotary_dim();
    read_theta();
    apply_keywords(overrides_, settings_);
    check_scaling_agrees(dicts_.callers, overrides_, settings_);
    fill_lengths();
    if (model_.fact("window_at_end") || model_.is_latent()) move_window_to_end();
    if (!overridden("axes") || !overrides_["inv_freq"]) read_widths();
    settings_ = complete_settings(std::move(settings_));
    if (!model_.is_latent()) drop_softmax_factor();
    if (!overridden("axes") && settings_.rotates()) read_sections();
    if (model_.fact("reversed") && !overrides_["inv_freq"]) reverse();
    return {std::move(settings_), std::move(from_defaults_), replaced_theta_};
  }

 private:
  [[nodiscard]] bool overridden(const char* key) const { return overrides_[key].is_present(); }

  [[nodiscard]] std::string label() const { return rope_label(model_, layer_.type); }

  // Some configs have one value per layer in place of a number.
  [[nodiscard]] Field for_this_layer(const Field& value) const {
    return value.is_list() && model_.given("layer_types") ? value.item(layer_.index) : value;
  }

  void refuse_unless(bool agrees, const Field& stray, double value, const char* setting) const {
    require(agrees, stray.path(), " is ", stray.shown(), ", but ", model_.label(),
            " does not read it there, and would use ", value, ": give ", setting, " to settle it");
  }

  void refuse_if_differs(const Field& stray, double value, const char* setting) const {
    if (!stray) return;
    const Field own = for_this_layer(stray);
    refuse_unless(own.is_number() && own.number() == value, stray, value, setting);
  }

  // The top level's values for this key in any spelling, less those of other layer types.
  [[nodiscard]] std::vector<Field> spellings_of(const char* key) const {
    std::vector<Field> values = model_.in_any_spelling(key);
    const Field by_type = model_.fact("by_layer_type");
    for (const std::string& type : by_type.keys()) {
      for (const std::string& name : by_type[type]["keys"][key].texts(kMaxLayers)) {
        std::erase_if(values, [&](const Field& v) { return v.path() == model_.file[name].path(); });
      }
    }
    if (model_.given(key)) values.push_back(model_.given(key));
    return values;
  }

  void check_other_spellings(const char* key, double value, const char* setting) const {
    for (const Field& stray : spellings_of(key)) refuse_if_differs(stray, value, setting);
  }

  int64_t whole(const char* key, int64_t least, int64_t most, const char* setting) {
    const int64_t value = model_.given_or_default(key).integer(least, most);
    if (!model_.given(key)) {
      // Gemma 4's full layers have a head size of their own, beside the other layers' head_dim.
      if (!model_.fact("by_layer_type")[label()]["defaults"][key]) {
        check_other_spellings(key, static_cast<double>(value), setting);
      }
      from_defaults_.insert(setting);
    }
    return value;
  }

  // A number that may stand in the dict or at the top level. `if_absent` is what none means.
  Field parameter(const char* key, double if_absent, const char* setting) {
    if (dicts_.callers[key]) return dicts_.callers[key];
    const Field default_dict = dicts_.is_default ? dicts_.own : Field();
    const Field outer = model_.given(key);
    Field value = dicts_.laid_over[key] | (dicts_.is_default ? Field() : dicts_.own[key]);
    if (!value.is_present() && !default_dict[key]) value = for_this_layer(outer);
    if (value) {
      // The dict goes before the model's own key at the top level, but not before other keys.
      for (const Field& stray : spellings_of(key)) {
        if (stray.path() != outer.path()) refuse_if_differs(stray, value.number(), setting);
      }
      return value;
    }

    Field fallback = default_dict[key] | model_.default_of(key);
    // transformers takes a null for "none", not for the default.
    if (value.is_null() && fallback) value.refuse("be a number");
    if (!fallback && if_absent == 0) return fallback;
    const double used = fallback ? fallback.number() : if_absent;
    check_other_spellings(key, used, setting);
    // rope_scaling replaces all of rope_parameters, which traps those who add it by hand.
    refuse_if_differs(model_.file["rope_parameters"][key], used, setting);
    if (fallback) from_defaults_.insert(setting);
    return fallback;
  }

  // transformers saves a layer type's own sizes as per_layer_config, which then stands alone.
  int64_t head_part(const char* key, int64_t least, const char* setting) {
    if (model_.given("per_layer_config") && !layer_.file[key] && model_.file[key]) {
      return model_.file[key].integer(least, kMaxHeadDim);
    }
    return whole(key, least, kMaxHeadDim, setting);
  }

  void read_head() {
    int64_t& head_dim = settings_.head_dim;
    if (overridden("head_dim")) {
      head_dim = overrides_["head_dim"].integer(1, kMaxHeadDim);
      return;
    }
    head_dim = model_.is_latent() ? head_part("qk_nope_head_dim", 0, "head_dim") +
                                        head_part("qk_rope_head_dim", 1, "head_dim")
                                  : plain_head_dim();
    if (layer_.type == "sliding_attention") {
      refuse_if_differs(model_.file["swa_head_dim"], static_cast<double>(head_dim), "head_dim");
    }
  }

  int64_t plain_head_dim() {
    if (model_.given_or_default("head_dim")) return head_part("head_dim", 1, "head_dim");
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
    int32_t& pairing = settings_.window.pairing;
    const Field interleave = model_.given("rope_interleave");
    if (overridden("pairing")) {
      // An unknown type must be given its pairing, so that shows no wish to overrule the file.
      if (model_.is_known() || model_.is_latent()) return;
      pairing = overrides_["pairing"].choice(kPairingNames);
    } else if (interleave || (interleave.is_null() && model_.is_latent())) {
      pairing = interleave.boolean() ? ROPEKIT_INTERLEAVED : ROPEKIT_HALF;
    } else {
      pairing = model_.fact("pairing").choice(kPairingNames);
      from_defaults_.insert("pairing");
    }
    for (const auto& [key, means_half] :
         {std::pair{"rope_interleave", false}, std::pair{"is_neox_style", true}}) {
      for (const Field& flag : model_.in_any_spelling(key)) {
        require((flag.boolean() == means_half) == (pairing == ROPEKIT_HALF), flag.path(), " is ",
                flag.shown(), ", but the pairing of ", model_.label(), " would be ",
                in_quotes(kPairingNames.at(static_cast<size_t>(pairing))), ": ",
                overridden("pairing") ? "give the other pairing, or remove the key"
                                      : "give pairing to settle it");
      }
    }
  }

  void read_rotary_dim() {
    constexpr const char* kFraction = "partial_rotary_factor";
    int64_t& width = settings_.window.rotary_dim;
    const bool has_fraction =
        dicts_.laid_over[kFraction] || dicts_.own[kFraction] || model_.given(kFraction);
    const bool counts_channels = !model_.is_known() || model_.fact("counts_rotary_channels");
    if (model_.is_latent()) {
      width = head_part("qk_rope_head_dim", 1, "rotary_dim");
      check_fractions();
    } else if (settings_.scaling.is(ROPEKIT_SCALING_PROPORTIONAL)) {
      width = settings_.head_dim;
    } else if (counts_channels && !has_fraction && model_.given_or_default("rotary_dim")) {
      width = whole("rotary_dim", 1, kMaxHeadDim, "rotary_dim");
      check_fractions();
    } else {
      const Field fraction = parameter(kFraction, 1, "rotary_dim");
      width = fraction ? rotated_channels(fraction, settings_.head_dim) : settings_.head_dim;
      if (dicts_.callers[kFraction]) return;
    }
    check_other_spellings("rotary_dim", static_cast<double>(width), "rotary_dim");
  }

  // For a window that was counted in channels. Latent attention has two more ideas of the head
  // that a fraction may be of: the config's head_dim, and the window itself.
  void check_fractions() const {
    constexpr const char* kFraction = "partial_rotary_factor";
    const auto width = static_cast<double>(settings_.window.rotary_dim);
    const Field stated = model_.given_or_default("head_dim");
    const Field in_dict =
        dicts_.laid_over[kFraction] | (dicts_.is_default ? Field() : dicts_.own[kFraction]);
    for (const Field& fraction : in_dict ? std::vector{in_dict} : spellings_of(kFraction)) {
      const auto fits = [&](double head) {
        return std::floor(head * for_this_layer(fraction).number()) == width;
      };
      refuse_unless(fits(static_cast<double>(settings_.head_dim)) ||
                        (model_.is_latent() && (fits(width) || (stated && fits(stated.number())))),
                    fraction, width, "rotary_dim");
    }
  }

  void read_theta() {
    const Field callers = overrides_["theta"] | dicts_.callers["rope_theta"];
    if (callers || overrides_["inv_freq"]) {
      if (callers) settings_.theta = callers.positive();
      if (!is_by_layer_type(overrides_["scaling"])) note_replaced_theta();
      if (!overridden("scaling") && !overrides_["inv_freq"]) settle_rope_ratio(model_, settings_);
      return;
    }
    const Field thetas = model_.given("layer_rope_theta");
    if (thetas && !model_.fact("layer_rope_theta_only_switches")) {
      settings_.theta = thetas.item(layer_.index).positive();
      return;
    }
    const Field theta = parameter("rope_theta", 0, "theta");
    require(theta.is_present(), "rope_theta is missing, and ", model_.label(),
            " has no known default: give theta");
    settings_.theta = theta.positive();
    if (const Field ratio = theta_multiplier(model_)) {
      settings_.theta *= ratio.positive();
      from_defaults_.erase("theta");
    }
  }

  void note_replaced_theta() {
    const Field theta = dicts_.own["rope_theta"] | for_this_layer(model_.given("rope_theta")) |
                        model_.default_of("rope_theta");
    if (theta.is_number()) replaced_theta_ = theta.number();
  }

  void read_scaling() {
    Scaling& scaling = settings_.scaling;
    scaling = read_scaling_dict(model_, dicts_.of_scaling(), overrides_);
    if (!layer_.is_scaled) scaling = {};
    if (auto other = overridden("scaling") ? std::nullopt : read_scaling_outside_dict(model_)) {
      require(scaling.is(ROPEKIT_SCALING_DEFAULT), "the config has a \"", other->name(),
              "\" scaling in keys of its own, beside that of ", dicts_.of_scaling().path(),
              ": give scaling to settle it");
      scaling = std::move(*other);
      return;
    }
    if (scaling.is(ROPEKIT_SCALING_DEFAULT)) return;
    if (dicts_.is_default && !dicts_.laid_over) from_defaults_.insert("scaling");

    // The top level's lengths go before those in the file's dict, but not before the caller's.
    ropekit_scaling& values = scaling.values;
    if (!dicts_.callers && model_.given("max_position_embeddings")) {
      values.max_position_embeddings = 0;
    }
    if (!dicts_.callers || values.original_max_position_embeddings == 0) {
      read_trained_length(values.original_max_position_embeddings);
    }
    if (scaling.is(ROPEKIT_SCALING_PROPORTIONAL)) {
      const Field fraction = parameter("partial_rotary_factor", 1, "scaling");
      if (fraction) values.partial_rotary_factor = fraction.positive();
    }
    const Field gain = model_.default_of("attention_factor");
    const bool is_flat = dicts_.laid_over && !is_by_layer_type(overrides_["scaling"]);
    if (gain && is_flat && scaling.is(ROPEKIT_SCALING_YARN) && values.attention_factor == 0) {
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
    refuse_if_differs(dicts_.of_scaling()[kKey], static_cast<double>(length), "scaling");
    if (!dicts_.of_scaling()[kKey]) from_defaults_.insert("scaling");
  }

  void fill_lengths() {
    ropekit_scaling& values = settings_.scaling.values;
    if (values.max_position_embeddings == 0 && reads_max_length(settings_.scaling) &&
        model_.given_or_default("max_position_embeddings")) {
      values.max_position_embeddings = whole("max_position_embeddings", 1, kMaxLength, "scaling");
    }
  }

  void move_window_to_end() {
    ropekit_window& window = settings_.window;
    if (!overridden("rotary_offset")) window.rotary_offset = -settings_.rotary_dim();
  }

  // Other models than DeepSeek's kind use mscale_all_dim for the amplitude alone.
  void drop_softmax_factor() {
    ropekit_scaling& values = settings_.scaling.values;
    if (values.mscale_all_dim == 0) return;
    values.attention_factor = amplitude(settings_.scaling, 0);
    values.mscale = values.mscale_all_dim = 0;
  }

  void read_widths() {
    const int64_t width = settings_.window.rotary_dim;
    settings_.axial_widths = read_axial_widths(model_, width != 0 ? width : settings_.head_dim);
  }

  void read_sections() {
    // Sections survive a rope_scaling that was added beside rope_parameters.
    const Field replaced = model_.given("rope_parameters");
    const std::array dicts{dicts_.laid_over, dicts_.own,
                           is_by_layer_type(replaced) ? Field() : replaced};
    Axes axes = read_axes(model_, dicts, settings_.window.rotary_dim / 2);
    if (axes.of_pair.empty()) return;
    if (axes.is_default || (dicts_.is_default && !dicts_.laid_over["mrope_section"])) {
      from_defaults_.insert("axes");
    }
    settings_.axes = std::move(axes.of_pair);
  }

  void reverse() {
    require(settings_.scaling.is(ROPEKIT_SCALING_DEFAULT), "this model turns the other way, ",
            "which ropekit does not combine with rope_type \"", settings_.scaling.name(), "\"");
    settings_.inv_freq = frequencies_of(settings_, 0);
    settings_.theta = 0;
    for (double& frequency : settings_.inv_freq) frequency = -frequency;
  }

  Model model_;
  const Layer& layer_;
  Field overrides_;
  LayerDicts dicts_;
  double replaced_theta_ = 0;
  Settings settings_;
  std::set<std::string> from_defaults_;
};

}  // namespace

LayerRope read_layer_rope(const Model& model, const Layer& layer, const Field& overrides) {
  return LayerReader(model, layer, overrides).read();
}

}  // namespace ropekit::frequencies
