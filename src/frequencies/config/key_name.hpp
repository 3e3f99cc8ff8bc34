// What the name of a config's key tells, where no table knows the key.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace ropekit::frequencies {

class KeyName {
 public:
  explicit KeyName(std::string_view key);

  [[nodiscard]] bool speaks_of_rope() const;

  // It turns RoPE on or off, as use_rotary_embedding does.
  [[nodiscard]] bool is_switch() const;

  // It is about a vision tower or the like, or about how the rotation is computed.
  [[nodiscard]] bool leaves_the_rope_alone() const;

  // It is about some of the layers, as swa_rope_theta is.
  [[nodiscard]] bool names_layers() const;

  // The keyword of Rope that it is about, or "".
  [[nodiscard]] std::string_view setting() const;

  using Words = std::initializer_list<std::string_view>;
  [[nodiscard]] bool has_word(Words words) const;

 private:
  [[nodiscard]] bool contains(Words parts) const;

  std::string name_;  // in lower case
  std::vector<std::string> words_;
};

std::string lower_case(std::string_view text);

}  // namespace ropekit::frequencies
