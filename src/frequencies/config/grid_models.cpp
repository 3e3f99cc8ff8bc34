#include "frequencies/config/grid_models.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "core/frequencies.hpp"
#include "frequencies/config/key_name.hpp"
#include "frequencies/config/keywords.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

struct Row {
  std::string_view name;
  std::string_view json;
};

#include "frequencies/config/grid_models.inc"

constexpr size_t kMaxKeys = 16;

Field row_of(const Field& name) {
  for (const Row& row : kRows) {
    if (name.is_text() && row.name == name.text()) {
      return Field::parse(row.json, "the table of image and video models");
    }
  }
  return {};
}

// One config, backed by its row of the table.
class GridModel {
 public:
  GridModel(Field file, Field row, Field overrides)
      : file_(std::move(file)), row_(std::move(row)), overrides_(std::move(overrides)) {}

  LayerRope read() {
    check_keys();
    Settings& settings = rope_.settings;
    settings.window.pairing = row_["pairing"].choice(kPairingNames);
    settings.window.blocks = static_cast<int32_t>(row_["blocks"].integer(1, kMaxHeadDim));
    rope_.from_defaults.insert("pairing");
    settings.theta = value("theta").positive();
    settings.head_dim = head_dim();
    settings.axial_widths = widths(settings.head_dim);
    int64_t total = 0;
    for (const int64_t width : settings.axial_widths) total += width;
    const bool is_partial = row_["split"].text() == "equal_thirds";
    if (is_partial) settings.window.rotary_dim = total;
    require(settings.head_dim == 0 || total == settings.head_dim || is_partial, "the axes take ",
            total, " channels, but the head has ", settings.head_dim);
    rearrange();
    for (const std::string& key : overrides_.keys()) rope_.from_defaults.erase(key);
    apply_keywords(overrides_, settings);
    if (!settings.inv_freq.empty()) settings.theta = 0;  // an override of it is in the list
    settings = complete_settings(settings);
    return rope_;
  }

 private:
  [[nodiscard]] Field rope_dict() const {
    return file_["rope_scaling"].has_members() ? file_["rope_scaling"] : file_["rope_parameters"];
  }

  // From an override, the file or the defaults.
  Field value(const std::string& setting) {
    Field found = overrides_[setting];
    if (setting == "theta" && row_["keys"]["theta"]) found = found | rope_dict()["rope_theta"];
    for (const std::string& key : row_["keys"][setting].texts(kMaxKeys)) found = found | file_[key];
    if (found) return found;
    Field fallback = row_["defaults"][setting];
    if (fallback) rope_.from_defaults.insert(setting == "widths" ? "axes" : setting);
    return fallback;
  }

  // Zero where the widths alone give it.
  int64_t head_dim() {
    if (const Field size = value("head_dim")) return size.integer(1, kMaxHeadDim);
    if (!row_["keys"]["hidden_size"]) return 0;
    const int64_t hidden = value("hidden_size").integer(1, kMaxLength);
    const int64_t size = hidden / value("heads").integer(1, hidden);
    if (rope_.from_defaults.erase("hidden_size") + rope_.from_defaults.erase("heads") > 0) {
      rope_.from_defaults.insert("head_dim");
    }
    return size;
  }

  // The channels of each axis.
  std::vector<int64_t> widths(int64_t size) {
    const std::string split = row_["split"].text();
    if (split == "thirds") return {size - size / 6 * 4, size / 6 * 2, size / 6 * 2};
    if (split == "equal_thirds") return {size / 6 * 2, size / 6 * 2, size / 6 * 2};
    if (split == "quarter_for_time") return {size / 4, size / 8 * 3, size / 8 * 3};
    if (split != "listed") return {size / 2, size / 2};
    std::vector<int64_t> listed;
    const Field list = value("widths");
    for (const Field& item : list.items(core::kMaxAxes)) {
      listed.push_back(item.integer(2, kMaxHeadDim));
    }
    if (listed.empty()) list.refuse("not be empty");
    return listed;
  }

  // Runs that Rope.axial can't make become a list of frequencies, with an axis for each pair.
  void rearrange() {
    Settings& settings = rope_.settings;
    const std::string split = row_["split"].text();
    const Field scales = value("ntk_scales");
    rope_.from_defaults.erase("ntk_scales");
    const bool overrides_lists = overrides_["inv_freq"] || overrides_["axes"];
    const bool is_partial = settings.window.rotary_dim != 0;
    if (!scales && !split.starts_with("alternate") && !is_partial && !overrides_lists) return;

    const Settings axial = complete_settings(settings);
    settings.head_dim = axial.head_dim;
    settings.inv_freq = frequencies_of(axial, 0);
    settings.axes = axes_of(axial);
    settings.axial_widths.clear();
    const std::vector<double> plain = settings.inv_freq;
    const size_t pairs = plain.size();
    for (size_t pair = 0, first = 0; pair < pairs; ++pair) {
      const auto axis = static_cast<size_t>(settings.axes[pair]);
      if (pair > 0 && settings.axes[pair - 1] != settings.axes[pair]) first = pair;
      if (scales && pair > first) {  // Cosmos: NTK scaling divides a run's last pair by its scale
        const double share = 2.0 * static_cast<double>(pair - first) /
                             static_cast<double>(axial.axial_widths[axis] - 2);
        settings.inv_freq[pair] /= std::pow(scales.item(axis).positive(), share);
      } else if (split == "alternate_frequencies" && axis == 1) {  // Pixtral
        settings.inv_freq[pair] *= std::pow(axial.theta, -1.0 / static_cast<double>(pairs));
      }
    }
    if (split != "alternate_axes") return;
    for (size_t pair = 0; pair < pairs; ++pair) {  // Kimi: the second axis comes first
      settings.inv_freq[pair] = plain[pair / 2];
      settings.axes[pair] = pair % 2 == 0 ? 1 : 0;
    }
  }

  void check_keys() const {
    require(!overrides_["scaling"], "an image or video model takes no scaling; give inv_freq");
    for (const std::string& key : row_["needs"].keys()) {
      require(file_[key].shown() == row_["needs"][key].shown(),
              "the model has no RoPE: ", file_[key].path(), " is ",
              file_[key] ? file_[key].shown() : "not set");
    }
    const Field dict = rope_dict();
    for (const std::string& key : dict.keys()) {
      const bool is_type = key == "rope_type" || key == "type";
      const bool is_plain = is_type && dict[key].is_text() &&
                            (dict[key].text() == "axial" || dict[key].text() == "default");
      require(!dict[key] || is_plain || (key == "rope_theta" && row_["keys"]["theta"]),
              dict[key].path(), " is ", dict[key].shown(), ", which this model does not read");
    }
    std::vector<std::string> known = row_["harmless"].texts(kMaxKeys);
    known.insert(known.end(), {"rope_parameters", "rope_scaling"});
    for (const std::string& key : row_["needs"].keys()) known.push_back(key);
    for (const std::string& setting : row_["keys"].keys()) {
      for (const std::string& key : row_["keys"][setting].texts(kMaxKeys)) known.push_back(key);
    }
    for (const std::string& key : file_.keys()) {
      const bool is_off = !file_[key] || file_[key].shown() == "false";
      const bool is_default_theta = key == "rope_theta" && file_[key].is_number() &&
                                    file_[key].number() == row_["defaults"]["theta"].number();
      require(is_off || is_default_theta || !KeyName(key).speaks_of_rope() ||
                  std::find(known.begin(), known.end(), key) != known.end(),
              file_[key].path(), " is ", file_[key].shown(),
              ", which this model does not read: remove the key and give overrides instead");
    }
  }

  Field file_;
  Field row_;
  Field overrides_;
  LayerRope rope_;
};

ModelRope read_row(const Field& file, const Field& name, const Field& overrides) {
  const Field row = row_of(name);
  require(static_cast<bool>(row), name.path(), " ", name.shown(),
          " is unknown: give pairing if its config has axes_dims, ",
          "or build its RoPE with Rope.axial");
  if (row["refused"]) {
    core::fail(ROPEKIT_INVALID_VALUE, name.path(), " ", name.shown(),
               " is refused: ", row["refused"].text());
  }
  return {.type = name.text(),
          .groups = {{.rope = GridModel(file, row, overrides).read()}},
          .layers_known = false,
          .positions = row["positions"].text()};
}

}  // namespace

std::optional<ModelRope> read_grid_model(const Field& config, const Field& overrides) {
  if (config["_class_name"] && !config["model_type"]) {
    // With a pairing, an unknown class is read like any unknown model.
    if (!row_of(config["_class_name"]) && overrides["pairing"]) return std::nullopt;
    return read_row(config, config["_class_name"], overrides);
  }
  const Field row = row_of(config["model_type"]);
  if (row["split"]) return read_row(config, config["model_type"], overrides);
  // Published files give a vision_config the model_type of the whole model.
  const bool is_tower = config["patch_size"] && !config["vision_config"] && !config["text_config"];
  if (row["tower"] && is_tower) return read_row(config, row["tower"], overrides);
  return std::nullopt;
}

std::optional<ModelRope> read_vision_tower(const Field& config, const Field& overrides) {
  const Field holder = config["thinker_config"] | config;
  const Field file = holder["vision_config"];
  const Field name = row_of(file["model_type"])["split"] ? file["model_type"]
                                                         : row_of(holder["model_type"])["tower"];
  if (!name) return std::nullopt;
  return read_row(file, name, overrides);
}

}  // namespace ropekit::frequencies
