#include "frequencies/config/model.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "frequencies/config/key_name.hpp"
#include "frequencies/config/model_types.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

constexpr size_t kMaxSpellings = 8;

// Each key's other spellings in configs of any age.
constexpr auto kSpellings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"hidden_size", "n_embd"},
    {"hidden_size", "n_embed"},
    {"hidden_size", "d_model"},
    {"hidden_size", "dim"},
    {"num_attention_heads", "n_head"},
    {"num_attention_heads", "n_heads"},
    {"num_hidden_layers", "n_layer"},
    {"num_hidden_layers", "n_layers"},
    {"max_position_embeddings", "n_positions"},
    {"head_dim", "kv_channels"},
    {"head_dim", "attention_head_dim"},
    {"rope_theta", "rotary_emb_base"},
    {"rope_theta", "rope_embedding_base"},
    {"rope_theta", "rope_freq_constant"},
    {"rope_theta", "rotary_base"},
    {"rope_theta", "theta"},
    {"partial_rotary_factor", "rotary_pct"},
    {"partial_rotary_factor", "rotary_percent"},
    {"partial_rotary_factor", "rope_pct"},
    {"partial_rotary_factor", "rotary_percentage"},
    {"partial_rotary_factor", "rotary_emb_fraction"},
    {"partial_rotary_factor", "partial_rotary_factors"},
    {"rotary_dim", "rotary_emb_dim"},
    {"rotary_dim", "attn_rotary_emb"},
    {"rope_interleave", "rope_interleaved"},
    {"rope_interleave", "rotary_interleaved"},
    {"rope_interleave", "rotary_emb_interleaved"},
    {"rope_interleave", "rope_traditional"},
    {"rope_interleave", "original_rope"},
    {"is_neox_style", "rope_is_neox_style"},
    {"axes_dims", "axes_dim"},
    {"axes_dims", "axes_dims_rope"},
    {"axes_dims", "axes_dim_rope"},
    {"axes_dims", "rope_axes_dim"},
    {"axes_dims", "rope_axes_dims"},
    {"axes_dims", "rope_dim_list"},
});

// The keys about RoPE that the reader looks at in every model type, in any of their spellings.
constexpr auto kAlwaysRead = std::to_array<std::string_view>(
    {"rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "rotary_dim",
     "rope_interleave", "is_neox_style", "no_rope_layers", "no_rope_layer_interval",
     "layer_rope_theta", "mrope_section", "mrope_interleaved"});

std::vector<std::string> all_spellings(std::string_view key) {
  std::vector<std::string> names{std::string(key)};
  for (const auto& [usual, other] : kSpellings) {
    if (usual == key) names.emplace_back(other);
  }
  return names;
}

std::vector<std::string> spellings(const Model& model, std::string_view key) {
  if (!model.is_known()) return all_spellings(key);
  for (const Field& row : model.rows) {
    if (const Field list = row["keys"][key]) return list.texts(kMaxSpellings);
  }
  return {std::string(key)};
}

bool row_reads(const Field& row, const std::string& key) {
  if (row["defaults"][key] || row["needs"][key]) return true;
  for (const std::string& usual : row["keys"].keys()) {
    const auto names = row["keys"][usual].texts(kMaxSpellings);
    if (std::find(names.begin(), names.end(), key) != names.end()) return true;
  }
  const Field by_type = row["by_layer_type"];
  const auto types = by_type.keys();
  return std::any_of(types.begin(), types.end(),
                     [&](const std::string& type) { return row_reads(by_type[type], key); });
}

Field nested_text_config(const Field& config) {
  for (const char* key : {"text_config", "llm_config", "language_config", "thinker_config"}) {
    if (config[key]) return config[key];
  }
  return {};
}

void check_switches(const Model& model) {
  for (const std::string& key : model.fact("needs").keys()) {
    const Field needed = model.fact("needs")[key];
    const Field value = model.given(key) | model.default_of(key);
    require(value.shown() == needed.shown(), model.label(),
            " has a RoPE that ropekit reads only where ", key, " is ", needed.shown(),
            ", but it is ", value ? value.shown() : "not set");
  }
}

// A known type's code decides this: ModernBERT's configs say "absolute", and it rotates.
void check_kind_of_embedding(const Field& file, const Field& overrides) {
  for (const char* key : {"position_embedding_type", "positional_embedding_type", "pos_emb",
                          "position_embedding", "position_encoding_type", "pos_emb_type"}) {
    const Field kind = file[key];
    if (!kind.is_text()) continue;
    const KeyName name(kind.text());
    require(name.speaks_of_rope(), "the model has no RoPE: ", kind.path(), " is ", kind.shown());
    const std::string_view setting = name.setting();
    require(setting.empty() || overrides[setting].is_present(), kind.path(), " is ", kind.shown(),
            ": give ", setting, " to say what that means");
  }
}

// Positions on a grid would otherwise be taken for those of a sequence.
void check_grid_has_axes(const Model& model, const Field& overrides) {
  const Field& file = model.file;
  const Field sign = file["_diffusers_version"] | file["_class_name"] |
                     (file["vocab_size"] ? Field() : file["patch_size"]);
  require(!sign || model.given("axes_dims") || overrides["axes"].is_present(), sign.path(),
          " marks a model of images, video or sound, and the config does not say how its axes ",
          "share the channels: build its RoPE with Rope.axial, or give axes");
}

void check_unknown_model(const Model& model, const Field& overrides) {
  const Field& file = model.file;
  check_kind_of_embedding(file, overrides);
  const bool names_theta = !model.in_any_spelling("rope_theta").empty() || file["rope_parameters"];
  require(names_theta || !is_model_type_without_rope(model.type), model.label(), " has no RoPE");
  require(static_cast<bool>(overrides["pairing"]),
          model.type.empty() ? "the config has no model_type" : model.label() + " is unknown",
          ", and a config does not say how channels are paired: give pairing, \"half\" or "
          "\"interleaved\"");
  check_grid_has_axes(model, overrides);
}

}  // namespace

bool Model::is_latent() const {
  return static_cast<bool>(is_known() ? fact("latent") : given("qk_rope_head_dim"));
}

std::string Model::label() const {
  return type.empty() ? "a model with no model_type" : "model_type " + in_quotes(type);
}

Field Model::fact(std::string_view name) const {
  Field found;
  for (const Field& row : rows) found = found | row[name];
  return found;
}

Field Model::given(std::string_view key) const {
  Field found = Field::missing(file[key].path()) | layer_file[key];
  for (const std::string& name : spellings(*this, key)) found = found | file[name];
  return found;
}

Field Model::default_of(std::string_view key) const {
  Field found;
  for (const Field& row : rows) found = found | row["defaults"][key];
  return found ? found : Field::missing(file[key].path());
}

Field Model::given_or_default(std::string_view key) const {
  const Field value = given(key);
  return value.is_present() ? value : default_of(key);
}

std::vector<Field> Model::in_any_spelling(std::string_view key) const {
  std::vector<Field> values;
  for (const std::string& name : all_spellings(key)) {
    if (file[name]) values.push_back(file[name]);
  }
  return values;
}

bool Model::reads(const std::string& key) const {
  const auto* const other = std::find_if(kSpellings.begin(), kSpellings.end(),
                                         [&](const auto& pair) { return pair.second == key; });
  const std::string_view usual = other == kSpellings.end() ? std::string_view(key) : other->first;
  if (std::find(kAlwaysRead.begin(), kAlwaysRead.end(), usual) != kAlwaysRead.end()) return true;
  if (is_latent() && (key == "qk_rope_head_dim" || key == "qk_nope_head_dim")) return true;
  if (!is_known()) return usual == "axes_dims" || (key == "yarn" && file[key].is_object());
  return std::any_of(rows.begin(), rows.end(),
                     [&](const Field& row) { return row_reads(row, key); });
}

Model find_language_model(const Field& config, const Field& overrides) {
  Model model{.file = config};
  if (config["model_type"]) model.type = config["model_type"].text();
  Field holder;  // the row of the config that holds this one, which may add defaults
  Field row = model_type_row(model.type);
  while (row ? row["text"] : nested_text_config(model.file)) {
    const Field inner = row ? model.file[row["text"].text()] : nested_text_config(model.file);
    require(inner || row["flat"], inner.path(), " is missing, and ", model.label(),
            " keeps its language model's settings there");
    if (inner && !row["has_own_rope"]) model.holders.push_back(model.file);
    const bool names_type = inner["model_type"] && !row["fixed_text_type"];
    const Field type = names_type ? inner["model_type"] : row["text_type"];
    model.type = type ? type.text() : "";
    model.file = inner | model.file;
    holder = std::exchange(row, model_type_row(model.type));
  }
  if (!row) {
    check_unknown_model(model, overrides);
    return model;
  }
  if (row["refused"]) {
    core::fail(ROPEKIT_INVALID_VALUE, model.label(), " is refused: ", row["refused"].text());
  }
  model.rows = {holder, row};
  check_switches(model);
  return model;
}

}  // namespace ropekit::frequencies
