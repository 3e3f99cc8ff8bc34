// Reading JSON that a user wrote: limits before parsing, and errors that name the key and the
// value.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ropekit/ropekit.h"

namespace ropekit::frequencies {

inline constexpr size_t kMaxJsonBytes = size_t{16} << 20;
inline constexpr size_t kMaxJsonValues = 500'000;
inline constexpr int kMaxJsonDepth = 64;

// A place in a JSON document, which it keeps alive. The place may be empty.
class Field {
 public:
  Field() = default;

  // The text must hold an object. It may have the NaN and Infinity that Python writes. `name` is
  // what errors call the whole text.
  static Field parse(std::string_view text, std::string_view name);

  static Field missing(std::string path) { return {nullptr, std::move(path)}; }

  // Whether it holds a value. Null is none, as in transformers.
  explicit operator bool() const;
  [[nodiscard]] bool is_present() const { return value_ != nullptr; }  // as null too
  [[nodiscard]] bool is_null() const { return is_present() && !*this; }
  [[nodiscard]] bool is_number() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_boolean() const;
  [[nodiscard]] const std::string& path() const { return path_; }  // such as "rope_scaling.factor"
  [[nodiscard]] std::string shown() const;                         // its JSON, cut short
  [[nodiscard]] bool equals(const Field& other) const;             // both hold the same value

  // Without a value, it has no members and no items.
  Field operator[](std::string_view key) const;
  [[nodiscard]] Field item(size_t index) const;  // refuses a list that is too short
  [[nodiscard]] bool has_members() const;
  [[nodiscard]] bool has_items() const;
  [[nodiscard]] bool holds_an_object() const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] std::vector<Field> items(size_t most) const;
  [[nodiscard]] std::vector<std::string> texts(size_t most) const;

  // Each refuses a value of another type, or out of range.
  [[nodiscard]] double number() const;
  [[nodiscard]] double positive() const;
  [[nodiscard]] int64_t integer(int64_t least, int64_t most) const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] int32_t choice(std::span<const std::string_view> names) const;

  // Fails with "<path> must <rule>, but got <value>".
  [[noreturn]] void refuse(std::string_view rule,
                           ropekit_status status = ROPEKIT_INVALID_VALUE) const;

 private:
  Field(std::shared_ptr<const nlohmann::json> value, std::string path);

  std::shared_ptr<const nlohmann::json> value_;
  std::string path_;
};

// The first of two places that holds a value, or else that holds null.
inline Field operator|(const Field& first, const Field& second) {
  if (first) return first;
  return second || (second.is_null() && !first.is_null()) ? second : first;
}

// A user's text for a message: in quotes, escaped and cut short.
std::string in_quotes(std::string_view text);

template <class Names>
std::string listed(const Names& names) {
  std::string list;
  for (const auto& name : names) list += (list.empty() ? "" : ", ") + in_quotes(name);
  return list;
}

}  // namespace ropekit::frequencies
