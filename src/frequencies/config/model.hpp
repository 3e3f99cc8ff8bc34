// The language model's part of a config, backed by what the table knows of its model_type.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "frequencies/config/json.hpp"

namespace ropekit::frequencies {

// Keys are asked for by their usual name, whatever this model type calls them.
struct Model {
  std::string type;  // empty if the config names none
  Field file;
  Field layer_file;            // one layer's entry of per_layer_config, which goes before the file
  std::vector<Field> rows;     // of the table, the most specific first; none for an unknown type
  std::vector<Field> holders;  // the configs around `file`, unless their RoPE keys are their own

  [[nodiscard]] bool is_known() const { return !rows.empty(); }
  [[nodiscard]] bool is_latent() const;     // DeepSeek's attention
  [[nodiscard]] std::string label() const;  // for messages
  [[nodiscard]] Field fact(std::string_view name) const;
  [[nodiscard]] Field given(std::string_view key) const;
  [[nodiscard]] Field default_of(std::string_view key) const;
  [[nodiscard]] Field given_or_default(std::string_view key) const;

  // The values that the file gives this key in any model's spelling, read by this model or not.
  [[nodiscard]] std::vector<Field> in_any_spelling(std::string_view key) const;

  // Whether the reader uses a key of the file, or compares it with what it uses.
  [[nodiscard]] bool reads(const std::string& key) const;
};

// Descends into nested configs. Refuses a model that has no RoPE, or one that can't be read.
Model find_language_model(const Field& config, const Field& overrides);

}  // namespace ropekit::frequencies
