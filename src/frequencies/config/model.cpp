#include "frequencies/config/model.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "frequencies/config/model_types.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

constexpr size_t kMaxSpellings = 8;

// Each key's other spellings in configs of any age.
constexpr std::array<std::pair<std::string_view, std::string_view>, 18> kSpellings{{
    {"hidden_size", "n_embd"},
    {"hidden_size", "n_embed"},
    {"hidden_size", "d_model"},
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
    {"partial_rotary_factor", "rotary_pct"},
    {"partial_rotary_factor", "rope_pct"},
    {"partial_rotary_factor", "rotary_percentage"},
    {"partial_rotary_factor", "rotary_emb_fraction"},
    {"partial_rotary_factor", "partial_rotary_factors"},
}};

// The keys with "rope" or "rotary" in their names that the reader understands for every model type.
constexpr std::array<std::string_view, 11> kUnderstood{
    "rope_parameters",  "rope_scaling",     "rope_theta",     "partial_rotary_factor",
    "rotary_dim",       "rope_interleave",  "no_rope_layers", "no_rope_layer_interval",
    "qk_rope_head_dim", "layer_rope_theta", "use_rope"};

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

bool reads(const Field& row, const std::string& key) {
  if (row["defaults"][key] || row["needs"][key]) return true;
  for (const std::string& usual : row["keys"].keys()) {
    const auto names = row["keys"][usual].texts(kMaxSpellings);
    if (std::find(names.begin(), names.end(), key) != names.end()) return true;
  }
  const Field by_type = row["by_layer_type"];
  const auto types = by_type.keys();
  return std::any_of(types.begin(), types.end(),
                     [&](const std::string& type) { return reads(by_type[type], key); });
}

bool speaks_of_rope(std::string_view key) {
  // "rope" also lies inside words such as "properties".
  return key.starts_with("rope") || key.find("_rope") != std::string_view::npos ||
         key.find("rotary") != std::string_view::npos;
}

Field nested_text_config(const Field& config) {
  for (const char* key : {"text_config", "llm_config", "language_config", "thinker_config"}) {
    if (config[key]) return config[key];
  }
  return {};
}

// transformers never reads a scaling that was added beside the text config, instead of inside it.
void check_no_scaling_beside(const Field& inner, const Field& outer) {
  const auto factor_of = [](const Field& config) {
    return config["rope_scaling"]["factor"] | config["rope_parameters"]["factor"];
  };
  const Field factor = factor_of(outer);
  require(!factor || factor_of(inner), factor.path(), " is ", factor.shown(),
          ", but the language model reads only ", inner.path(),
          ": move the scaling there, or give scaling");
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

void check_unknown_model(const Model& model, const Field& overrides) {
  const Field& file = model.file;
  const auto refuse_if = [&](bool no_rope, const char* key) {
    require(!no_rope, "the model has no RoPE: ", file[key].path(), " is ", file[key].shown());
  };
  refuse_if(file["alibi"].shown() == "true", "alibi");
  for (const char* key : {"rotary", "use_rope"}) refuse_if(file[key].shown() == "false", key);
  const Field kind = file["position_embedding_type"];
  refuse_if(kind && !speaks_of_rope(kind.text()), "position_embedding_type");

  const bool names_theta = !model.in_any_spelling("rope_theta").empty() || file["rope_parameters"];
  require(names_theta || !is_model_type_without_rope(model.type), model.label(), " has no RoPE");
  require(static_cast<bool>(overrides["pairing"]),
          model.type.empty() ? "the config has no model_type" : model.label() + " is unknown",
          ", and a config does not say how channels are paired: give pairing, \"half\" or "
          "\"interleaved\"");
  for (const Field& key : model.ignored_keys()) {
    require(key.is_boolean(), model.label(), " is unknown, and so is the meaning of its key ",
            key.path(), ", which is ", key.shown(), ": remove the key and give overrides instead");
  }
}

}  // namespace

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

std::vector<Field> Model::ignored_keys() const {
  std::vector<Field> ignored;
  for (const std::string& key : file.keys()) {
    const auto is_spelling = [&](const auto& pair) { return pair.second == key; };
    if (speaks_of_rope(key) && file[key] &&
        std::find(kUnderstood.begin(), kUnderstood.end(), key) == kUnderstood.end() &&
        std::none_of(kSpellings.begin(), kSpellings.end(), is_spelling) &&
        std::none_of(rows.begin(), rows.end(), [&](const Field& row) { return reads(row, key); })) {
      ignored.push_back(file[key]);
    }
  }
  return ignored;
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
    if (inner && !overrides["scaling"].is_present()) check_no_scaling_beside(inner, model.file);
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
